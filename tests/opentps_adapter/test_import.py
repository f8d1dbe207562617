"""The side effects of importing OpenTPS."""

import subprocess
import sys


def test_adapter_import_prints_nothing_and_keeps_logging():
    script = "import logging, opentps_stfrue as s; s.PriorSegmentationCT; assert not logging.root.handlers"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert process.stdout + process.stderr == b""
