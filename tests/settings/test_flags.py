import ast
import re
from pathlib import Path

import pytest
from typer.main import get_command

import opentps_stfrue
from opentps_stfrue.cli import app
from opentps_stfrue.settings.flags import format_flags


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("`beam_model`", "--beam-model"),
        ("`engine=fast`", "--engine fast"),
        ("`gantry_deg`", "--gantry"),
        ("`dose_gy`", "--dose"),
        ("`overrides=Gas=all`", "--override Gas=all"),
        ("`overrides=Bowel gas=all`", '--override "Bowel gas=all"'),
        ("`aligned=True`", "--aligned"),
        ("`cross_check=False`", "--no-cross-check"),
        ("`show_patient=False`", "--hide-patient"),
        ("`folder`", "FOLDER"),
        ("`PatientID`", "`PatientID`"),
    ],
)
def test_format_flags_reference_becomes_flag(reference, expected):
    assert format_flags(f"Specify {reference}.") == f"Specify {expected}."


def test_format_flags_positional_keyword_becomes_argument():
    assert format_flags("`model` and `alpha`", ["model"]) == "MODEL and --alpha"


def list_message_texts(path):
    """Return the string literals of a module, except docstrings and the messages of programming errors."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    excluded_nodes = set()
    for node in ast.walk(tree):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_programming_error = isinstance(node, ast.Raise) and re.match(r"raise (Type|Value)Error", ast.unparse(node))
        if is_docstring or is_programming_error:
            excluded_nodes.update(ast.walk(node))
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in excluded_nodes)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_format_flags_every_reference_in_package_is_a_command_line_option():
    parameters = [parameter for command in get_command(app).commands.values() for parameter in command.params]
    flags = {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    arguments = {parameter.name.upper() for parameter in parameters if parameter.param_type_name == "argument"}
    unknown_references = {
        (path.name, reference)
        for path in Path(opentps_stfrue.__file__).parent.rglob("*.py")
        for text in list_message_texts(path)
        for reference in re.findall(r"`[a-z][a-z_]*(?:=[^`]+)?`", text)
        if format_flags(reference).split()[0] not in flags | arguments
    }
    assert unknown_references == set()
