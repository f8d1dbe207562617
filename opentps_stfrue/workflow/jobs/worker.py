"""The process that a `SubprocessExecutor` starts, with the arguments WORK_DIRECTORY and PRELOAD_MODULE.

The worker reads one call from its standard input: `(function, args, kwargs, has_progress_listener)`. It writes any
number of progress messages to its standard output, and then one result or error. All are pickles, on pipes that only
the two processes hold. If the input pipe closes, the parent has died: the worker interrupts the call, which ends its
child processes, and deletes the work directory.
"""

import _thread
import importlib
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from opentps_stfrue.errors import EngineError, InputError
from opentps_stfrue.runtime.memory import tune_memory

PICKLE_PROTOCOL = 5

_ORPHAN_SIGNAL = signal.SIGTERM
"""SIGINT would have no effect if the parent was started in the background, because it is then inherited as ignored."""


class MessageType(StrEnum):
    """The first item of a message to the parent. The worker sends the value, since its own module is `__main__`."""

    PROGRESS = "progress"
    RESULT = "result"
    ERROR = "error"


def serve_call(work_directory: Path, preload_module: str) -> None:
    """Read one call from the parent, run it, and send its outcome."""
    tune_memory()
    signal.signal(_ORPHAN_SIGNAL, signal.default_int_handler)
    input_pipe, output_pipe = _detach_pipes()

    def send_message(message_type: MessageType, *content: object) -> None:
        pickle.dump((message_type.value, *content), output_pipe, protocol=PICKLE_PROTOCOL)
        output_pipe.flush()

    @lru_cache(maxsize=1)  # This drops a message that repeats the previous one.
    def send_progress(step: str, fraction_done: float) -> None:
        send_message(MessageType.PROGRESS, step, fraction_done)

    try:
        importlib.import_module(preload_module)
        function, args, kwargs, has_progress_listener = pickle.load(input_pipe)
        if has_progress_listener:
            kwargs["progress"] = send_progress
        threading.Thread(target=_interrupt_when_orphaned, args=(input_pipe,), daemon=True).start()
        send_message(MessageType.RESULT, function(*args, **kwargs))
    except (KeyboardInterrupt, BrokenPipeError, EOFError):  # The parent has died.
        shutil.rmtree(work_directory, ignore_errors=True)
    except (InputError, EngineError) as error:
        send_message(MessageType.ERROR, error)
    except Exception:
        with suppress(BrokenPipeError):
            send_message(MessageType.ERROR, RuntimeError(traceback.format_exc()))


def _detach_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Move the parent's pipes from stdin and stdout to descriptors that libraries and child processes do not use.

    On Windows, a child process that inherits a pipe hangs at its start while a thread is blocked reading that pipe.
    """
    input_pipe = os.fdopen(os.dup(0), "rb")
    output_pipe = os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    os.dup2(2, 1)
    return input_pipe, output_pipe


def _interrupt_when_orphaned(input_pipe: BinaryIO) -> None:
    """Wait for the end of `input_pipe`, and then raise `KeyboardInterrupt` in the main thread."""
    os.read(input_pipe.fileno(), 1)
    _thread.interrupt_main(_ORPHAN_SIGNAL)


if __name__ == "__main__":
    serve_call(Path(sys.argv[1]), sys.argv[2])
