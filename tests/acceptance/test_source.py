"""Rules for the source that neither ruff, mypy nor import-linter checks."""

import inspect
import re
from collections import Counter

import pytest

import opentps_stfrue as stfrue
from tests.public_data import ROOT

PUBLIC_FUNCTIONS = [name for name in stfrue.__all__ if inspect.isfunction(getattr(stfrue, name))]


def test_package_directories_hold_at_most_20_modules():
    module_counts = Counter(path.parent for path in (ROOT / "opentps_stfrue").rglob("*.py") if path.stem != "__init__")
    assert {directory: count for directory, count in module_counts.items() if count > 20} == {}


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_documents_every_argument(name):
    function = getattr(stfrue, name)
    docstring = inspect.getdoc(function)
    parameters = inspect.signature(function).parameters
    assert [parameter for parameter in parameters if not re.search(rf"[ *]{parameter}:", docstring)] == []


def test_only_acceptance_and_smoke_tests_import_benchmarks():
    paths = [path for path in (ROOT / "tests").rglob("*.py") if not {"acceptance", "benchmark_smoke"} & set(path.parts)]
    assert [path for path in paths if "from benchmarks" in path.read_text(encoding="utf-8")] == []
