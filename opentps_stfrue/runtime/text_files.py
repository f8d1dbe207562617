"""Decoding the text files that users supply."""

from pathlib import Path

import chardet

from opentps_stfrue.errors import InputError, translate_read_errors

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
"""A short file has too few characters to tell one single-byte code page from another, so only one is a candidate."""

_REMEDY = "Specify a text file that is saved as UTF-8, UTF-16 or Windows-1252."


def read_text(path: Path) -> str:
    """Return the text of `path` without a byte order mark, and with every line ending converted to a line feed.

    Raises:
        InputError: The file is missing, unreadable, binary or in an unsupported encoding.
    """
    with translate_read_errors(path, "text", _REMEDY):
        content = path.read_bytes()
        encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise InputError(f"{path}: cannot be read as text (the content is binary). {_REMEDY}")
        return path.read_text(encoding)
