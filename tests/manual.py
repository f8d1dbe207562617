"""The snippets of the manual, and running them."""

import os
import re
import subprocess

from tests.programs import STFRUE
from tests.public_data import ROOT


def read_snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run_snippet(script, cwd):
    """Run a shell snippet as a user whose virtual environment is active."""
    environment = os.environ | {"PATH": f"{STFRUE.parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["sh", "-ec", script], cwd=cwd, env=environment, capture_output=True, text=True, check=False)


def link_demo_checkout(directory, demo_directory):
    """Make `directory` resemble a checkout after `make demo`, and return it."""
    (directory / "build").mkdir()
    (directory / "build" / "demo").symlink_to(demo_directory)
    (directory / ".venv").symlink_to(STFRUE.parents[1])
    return directory


def write_site(directory, text):
    """Write a site file, and link OpenTPS's generic machine under the names that the manual uses."""
    from opentps_stfrue.opentps_adapter.mcsquare.executable import SHIPPED_MCSQUARE_DIRECTORY

    (directory / "site.toml").write_text(text)
    (directory / "room1.txt").symlink_to(SHIPPED_MCSQUARE_DIRECTORY / "BDL" / "BDL_default_DN_RangeShifter.txt")
    (directory / "ct-120kV").symlink_to(SHIPPED_MCSQUARE_DIRECTORY / "Scanners" / "UCL_Toshiba")
