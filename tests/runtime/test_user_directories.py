"""The read-only home directory of these tests has a regular file in its path, so root cannot write there either."""

import os
import subprocess
import sys

from opentps_stfrue.runtime.user_directories import redirect_read_only_home

CACHE_USER_SCRIPT = """
import os
from opentps_stfrue.runtime.cache import get_or_compute
from opentps_stfrue.runtime.user_directories import get_cache_directory
import numpy as np

import opentps_stfrue.opentps_adapter

assert get_or_compute("test", 1, lambda: {"values": np.ones(2)})["values"].sum() == 2
assert get_cache_directory().stat().st_mode & 0o077 == 0
print(os.environ["HOME"], os.environ.get("XDG_CONFIG_HOME"))
"""


def test_cache_directory_read_only_home_is_private_and_deleted_at_exit(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "temporary").mkdir()
    home = tmp_path / "file" / "home"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    environment |= {"HOME": str(home), "TMPDIR": str(tmp_path / "temporary"), "STFRUE_CACHE_GB": "1"}
    process = subprocess.run([sys.executable, "-c", CACHE_USER_SCRIPT], env=environment, capture_output=True, text=True)
    assert process.stdout.endswith(f"{home} None\n"), process.stderr
    assert list((tmp_path / "temporary").glob("stfrue-*")) == []


def test_redirect_read_only_home_writable_home_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    with redirect_read_only_home():
        assert os.environ["HOME"] == str(tmp_path)
