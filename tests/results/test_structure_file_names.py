"""The file names of the masks in a result."""

from pathlib import PureWindowsPath

from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.results.directory import make_file_names


@given(st.lists(st.text(max_size=70) | st.sampled_from(["../x", "CON", "nul.txt", "a", "A", "."]), unique=True))
def test_make_file_names_any_text_gives_distinct_portable_names(names):
    stems = list(make_file_names(names).values())
    assert len({stem.casefold() for stem in stems}) == len(names)
    for name in (f"{stem}.nii.gz" for stem in stems):
        assert PureWindowsPath(name).name == name and not PureWindowsPath(name).is_reserved()
        assert len(name.encode()) < 256 and not name.startswith(".")
