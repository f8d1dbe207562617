"""SHA-256 digests of values and of this package's source code, for cache keys and job fingerprints.

The *calculation digest* identifies the code that can change a number in a result. It leaves out the modules that only
present or schedule results, and all docstrings, comments and formatting, so that editing those recalculates nothing.
"""

import ast
import dataclasses
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np

from opentps_stfrue.runtime.user_directories import get_cache_directory

PACKAGE_DIRECTORY = Path(__file__).parents[1]

NON_CALCULATING_PREFIXES = (
    "cli/",
    "gui/",
    "report/",
    "results/course_",
    "training/",
    "workflow/course/",
    "workflow/gui_session/",
    "workflow/research/",
)
"""The source paths that the calculation digest leaves out. Any other module counts, so a new one is safe by default."""

_CALCULATING_LIBRARIES = ("opentps", "numpy", "scipy", "SimpleITK", "pydicom")


def compute_digest(*inputs: object) -> str:
    """Return the hexadecimal digest of arrays, numbers and text, nested in sequences, sets, mappings and dataclasses.

    The names of the values' types are part of the digest. Directory names in stored courses contain such a digest, so
    the value for given `inputs` must never change.
    """
    checksum = hashlib.sha256()
    for chunk in _serialise_value(inputs):
        checksum.update(len(chunk).to_bytes(8))
        checksum.update(chunk)
    return checksum.hexdigest()


def _serialise_value(value: object) -> Iterator[bytes | memoryview]:
    yield type(value).__name__.encode()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view("u1").data
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        yield repr(value).encode()
    elif dataclasses.is_dataclass(value):
        yield from _serialise_value([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, Mapping):
        yield from _serialise_value(list(value.items()))
    elif isinstance(value, set | frozenset):
        yield from _serialise_value(sorted(value))
    elif isinstance(value, list | tuple):
        yield str(len(value)).encode()
        for item in value:
            yield from _serialise_value(item)
    else:
        raise TypeError(f"A value of type {type(value).__name__} cannot be part of a cache key.")


def compute_code_digest(*patterns: str) -> str:
    """Return the digest of the calculating libraries' versions and of the exact bytes of some of this package's files.

    Args:
        patterns: Glob patterns, relative to the package directory.

    Raises:
        FileNotFoundError: A pattern matches no file, so a moved module would silently drop out of the digest.
    """
    paths = []
    for pattern in patterns:
        matching_paths = list(PACKAGE_DIRECTORY.glob(pattern))
        if not matching_paths:
            raise FileNotFoundError(f"No source file matches the pattern {pattern!r}.")
        paths += matching_paths
    file_digests = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(paths)]
    return compute_digest(file_digests, _read_library_versions())


@dataclasses.dataclass(frozen=True)
class SourceSnapshot:
    """The source of the calculating modules, by relative path, and the library versions at one moment."""

    sources: Mapping[str, bytes]
    library_versions: list[str]

    @classmethod
    def read(cls, package_directory: Path) -> Self:
        """Read the calculating modules under `package_directory`."""
        paths = {path.relative_to(package_directory).as_posix(): path for path in package_directory.rglob("*.py")}
        names = sorted(name for name in paths if not name.startswith(NON_CALCULATING_PREFIXES))
        return cls({name: paths[name].read_bytes() for name in names}, _read_library_versions())

    @cached_property
    def digest(self) -> str:
        """The calculation digest.

        Parsing the sources takes about a second, so their digest is stored in the user's cache under a hash of their
        exact bytes. An entry that is missing or damaged is calculated again.
        """
        content_hash = hashlib.sha256(sys.version.encode())  # Syntax trees differ between Python versions.
        for name, source in self.sources.items():
            content_hash.update(name.encode() + hashlib.sha256(source).digest())
        entry_path = get_cache_directory() / "source-digests" / content_hash.hexdigest()

        syntax_digest = ""
        with suppress(OSError):
            syntax_digest = entry_path.read_text("latin-1")
        if not re.fullmatch("[0-9a-f]{64}", syntax_digest):
            syntax_digest = compute_digest({name: _hash_syntax_tree(source) for name, source in self.sources.items()})
            with suppress(OSError):
                entry_path.parent.mkdir(exist_ok=True)
                entry_path.write_text(syntax_digest, "latin-1")
        return compute_digest(syntax_digest, self.library_versions)


@cache
def _hash_syntax_tree(source: bytes) -> bytes:
    """Hash the syntax tree of `source`, which has no comments or formatting, without its docstrings."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A stray file, such as the ._module.py that macOS writes to some file systems.
        return hashlib.sha256(source).digest()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return hashlib.sha256(ast.dump(tree).encode()).digest()


def _is_docstring(statement: ast.stmt) -> bool:
    """Return whether `statement` is only a literal, as the docstring of a module, class, function or attribute is."""
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _read_library_versions() -> list[str]:
    return [version(name) for name in _CALCULATING_LIBRARIES]


# Read at import: after an upgrade, a running process must not store its results under the new code's digest.
_IMPORTED_SOURCES = SourceSnapshot.read(PACKAGE_DIRECTORY)


def get_calculation_digest() -> str:
    """Return the calculation digest of the code that this process imported."""
    return _IMPORTED_SOURCES.digest
