import logging

from opentps_stfrue.cli.console import log_to_terminal, print_warnings
from opentps_stfrue.errors import InputError
from tests.programs import run_cli


def test_print_warnings_names_options_by_flag(capsys):
    print_warnings(["Use `engine=mcsquare`."])
    assert capsys.readouterr().err == "Warning: Use --engine mcsquare.\n"


def test_log_to_terminal_prints_package_records_once_and_is_undone(capsys):
    logger = logging.getLogger("opentps_stfrue.workflow")
    with log_to_terminal():
        logger.debug("Hidden.")
        logger.warning("Lower `workers`.")
    assert capsys.readouterr().err == "Warning: Lower --workers.\n"
    assert logging.getLogger("opentps_stfrue").propagate


def test_error_names_positional_argument_of_running_command(tmp_path, monkeypatch):
    def raise_input_error(*arguments, **options):
        raise InputError("Check `model` and `alpha`.")

    monkeypatch.setattr("opentps_stfrue.cli.research.validate_paths", raise_input_error)
    process = run_cli("calibrate", "starter", tmp_path, "--out", tmp_path / "out")
    assert (process.returncode, process.stderr) == (2, "Error: Check MODEL and --alpha.\n")
