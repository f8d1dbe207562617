"""The exception types, and the convention by which a message names an option.

A message names an option by its Python keyword in backticks, alone (`primaries`) or with a value (`engine=fast`).
Each front end passes the message through `format_options` to name the option as a flag or as a form label.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_OPTION_REFERENCE = re.compile(r"`([a-z][a-z_]*)(?:=([^`]+))?`")


class InputError(ValueError):
    """An input cannot be used. The message names the file or option, the cause and the remedy.

    Attributes:
        option: The keyword of the option whose value is invalid, or None if the error is in a file.
    """

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class EngineNotApplicableError(InputError):
    """A dose engine would give a wrong dose for this plan or anatomy."""


class EngineError(RuntimeError):
    """A dose engine failed on valid input."""


class Cancelled(Exception):
    """The caller set the `cancel` event."""


def format_options(message: str, format_option: Callable[[str, str | None], str | None]) -> str:
    """Replace each option reference in `message` by `format_option(keyword, value)`, unless that returns None."""
    return _OPTION_REFERENCE.sub(lambda match: format_option(match[1], match[2]) or match[0], message)


@contextmanager
def translate_read_errors(source: object, file_type: str, remedy: str) -> Iterator[None]:
    """Convert any exception of a parser into an `InputError` that names `source`, the cause and `remedy`."""
    try:
        yield
    except (InputError, Cancelled, MemoryError):
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = error.strerror if isinstance(error, OSError) and error.strerror else lines[-1].strip()
        raise InputError(f"{source}: cannot be read as {file_type} ({cause.rstrip('.')}). {remedy}") from error


def parse_choice[T: str](option: str, value: str, choices: Iterable[T]) -> T:
    """Return the member of `choices` that equals `value` in any letter case. `choices` may be a `StrEnum`."""
    choices = list(choices)
    for choice in choices:
        if choice == value.lower():
            return choice
    raise InputError(f'`{option}` is "{value}". Expected {", ".join(choices[:-1])} or {choices[-1]}.', option)


def require_at_least(minimum: int, **options: int | None) -> None:
    """Raise an `InputError` for the first of `options` that is less than `minimum`. None is not checked."""
    for option, value in options.items():
        if value is not None and value < minimum:
            raise InputError(f"`{option}` is {value}. Expected at least {minimum}.", option)
