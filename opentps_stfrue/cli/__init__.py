"""The `stfrue` command.

The exit status is 0 on success, 2 for invalid input, 1 for a failure of the program and 130 after an interrupt.
"""

import io
import sys
from typing import Any

from typer.core import TyperGroup

from opentps_stfrue.cli import course, research
from opentps_stfrue.cli.clinical import app
from opentps_stfrue.cli.console import POSITIONAL_KEYWORDS, log_to_terminal, print_error
from opentps_stfrue.errors import EngineError, InputError
from opentps_stfrue.runtime.memory import tune_memory
from opentps_stfrue.runtime.platform import treat_termination_as_interrupt


class _CommandGroup(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Record the positional arguments of the selected command, so that messages do not name them as flags."""
        name, command, remaining_args = super().resolve_command(ctx, args)
        parameters = command.params if command else []
        POSITIONAL_KEYWORDS.set([str(param.name) for param in parameters if param.param_type_name == "argument"])
        return name, command, remaining_args

    def invoke(self, ctx: Any) -> Any:
        """Keep the traceback of an `EOFError`, which Typer takes for a closed prompt and reports as "Aborted!"."""
        try:
            return super().invoke(ctx)
        except EOFError as error:
            raise RuntimeError(f"A file or pipe ended unexpectedly ({error}).") from error


app.info.cls = _CommandGroup
app.add_typer(course.app)
app.add_typer(research.app)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    tune_memory()
    treat_termination_as_interrupt()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected output on Windows has a code page without α or ≥.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with log_to_terminal():
            app()
    except (InputError, EngineError) as error:
        print_error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
