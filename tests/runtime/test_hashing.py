"""The calculation digest, and the stability of the digests in stored directory names."""

import ast
import hashlib

import pytest

from opentps_stfrue.runtime import hashing
from opentps_stfrue.runtime.hashing import SourceSnapshot, compute_digest

SOURCE = '''"""A module."""

SCALE = 1.1
"""An attribute's docstring."""


def scale_dose(dose_gy, unit="Gy"):
    """Scale the dose."""
    return dose_gy * SCALE  # A comment.
'''


@pytest.fixture
def compute_package_digest(tmp_path, monkeypatch):
    """A function that writes files, by relative path, into a package with `SOURCE`, and returns its digest."""
    monkeypatch.setattr(hashing, "get_cache_directory", lambda: tmp_path)

    def write_and_compute(files):
        for name, text in ({"dose/scaling.py": SOURCE} | files).items():
            path = tmp_path / "package" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return SourceSnapshot.read(tmp_path / "package").digest

    return write_and_compute


@pytest.mark.parametrize(
    "files",
    [
        {"dose/scaling.py": SOURCE.replace("A module.", "Another text.")},
        {"dose/scaling.py": SOURCE.replace("An attribute's", "Another")},
        {"dose/scaling.py": SOURCE.replace('    """Scale the dose."""\n', "")},
        {"dose/scaling.py": SOURCE.replace("A comment.", "Another text.")},
        {"dose/scaling.py": SOURCE.replace("dose_gy * SCALE", "(\n        dose_gy*SCALE\n    )")},
        {"report/check_report.py": "WIDTH = 2"},
        {"report/templates/check.html.jinja": "<p>"},
        {"gui/panel.py": "WIDTH = 2"},
        {"results/course_trend.py": "THRESHOLD = 2"},
    ],
    ids=[
        "module docstring",
        "attribute docstring",
        "no docstring",
        "comment",
        "format",
        "report",
        "template",
        "gui",
        "trend",
    ],
)
def test_calculation_digest_ignores_text_and_presentation(compute_package_digest, files):
    assert compute_package_digest({}) == compute_package_digest(files)


@pytest.mark.parametrize(
    "files",
    [
        {"dose/scaling.py": SOURCE.replace("1.1", "1.2")},
        {"dose/scaling.py": SOURCE.replace("dose_gy * SCALE", "dose_gy / SCALE")},
        {"dose/scaling.py": SOURCE.replace('"Gy"', '"cGy"')},
        {"new_package/module.py": "LIMIT = 2"},
        {"dose/._scaling.py": "\0 not Python"},
    ],
    ids=["constant", "operator", "string", "new package", "invalid source"],
)
def test_calculation_digest_changes_with_calculating_code(compute_package_digest, files):
    assert compute_package_digest({}) != compute_package_digest(files)


def test_calculation_digest_changes_with_library_version(compute_package_digest, monkeypatch):
    original_digest = compute_package_digest({})
    monkeypatch.setattr(hashing, "version", lambda name: "99")
    assert compute_package_digest({}) != original_digest


def test_calculation_digest_of_unchanged_sources_parses_nothing(compute_package_digest, monkeypatch):
    original_digest = compute_package_digest({})
    monkeypatch.delattr(hashing, "_hash_syntax_tree")
    assert compute_package_digest({}) == original_digest


def test_calculation_digest_ignores_truncated_cache_entry(compute_package_digest, tmp_path):
    original_digest = compute_package_digest({})
    (entry_path,) = (tmp_path / "source-digests").iterdir()
    entry_path.write_text(entry_path.read_text()[:10])
    assert compute_package_digest({}) == original_digest


def test_snapshot_digest_is_that_of_the_sources_when_read(compute_package_digest, tmp_path):
    original_digest = compute_package_digest({})
    snapshot = SourceSnapshot.read(tmp_path / "package")
    compute_package_digest({"dose/scaling.py": "SCALE = 2"})
    assert snapshot.digest == original_digest


def test_calculating_modules_import_no_excluded_module_but_the_report():
    """An excluded module that a check calls could change its numbers unnoticed. The report only reads them."""
    excluded_prefixes = tuple(f"opentps_stfrue/{prefix}" for prefix in hashing.NON_CALCULATING_PREFIXES)
    allowed_prefixes = ("opentps_stfrue/report/", "opentps_stfrue/results/course_schema")
    for name, source in SourceSnapshot.read(hashing.PACKAGE_DIRECTORY).sources.items():
        imports = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom))
        paths = [f"{node.module}/".replace(".", "/") for node in imports]
        excluded_paths = [path for path in paths if path.startswith(excluded_prefixes)]
        assert name == "__main__.py" or all(path.startswith(allowed_prefixes) for path in excluded_paths), name


def test_compute_digest_keeps_the_encoding_of_stored_directory_names():
    chunks = [b"tuple", b"1", b"list", b"1", b"str", b"'abc'"]
    expected = hashlib.sha256(b"".join(len(chunk).to_bytes(8) + chunk for chunk in chunks)).hexdigest()
    assert compute_digest(["abc"]) == expected
