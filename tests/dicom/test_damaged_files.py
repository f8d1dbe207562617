"""A truncated or damaged file raises an `InputError` with its path, and no other exception."""

import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.dicom.readers.rt_dose import DoseFiles, read_planned_dose
from opentps_stfrue.dicom.readers.rt_ion_plan import read_plan
from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.dicom.readers.spatial_registration import read_registration
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.workflow.find_inputs import find_inputs
from tests.builders.dicom_export import write_export
from tests.builders.dicom_files import FRAME, OTHER_FRAME
from tests.builders.images import create_centred_image
from tests.programs import require_program

FILE_TYPES = ["ct", "jpeg", "plan", "structures", "dose", "reg"]
IMAGE = create_centred_image(np.random.default_rng(0).integers(-1000, 1000, (4, 10, 10)), (10, 10, 10))
PCT, CBCT = (Scan(IMAGE, "scan", tags={"FrameOfReferenceUID": frame}) for frame in (FRAME, OTHER_FRAME))


@pytest.fixture(scope="module")
def read_damaged_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    paths = write_export(directory, IMAGE, IMAGE)
    paths["ct"] = min(paths["pct"].iterdir())
    paths["jpeg"] = min(paths["cbct"].iterdir())
    subprocess.run(
        [require_program("dcmcjpeg"), shutil.copy(paths["jpeg"], directory / "uncompressed"), paths["jpeg"]], check=True
    )
    (directory / "uncompressed").unlink()
    readers = {
        "plan": read_plan,
        "structures": lambda path: read_structure_set(path).rasterise_structures(PCT),
        "dose": lambda path: read_planned_dose(DoseFiles.from_path(path), PCT),
        "reg": lambda path: read_registration(path, CBCT, PCT),
    }

    def read_file(file_type, damage):
        """Damage a file, and return the errors from indexing its directory and from reading it (None for none)."""
        content = paths[file_type].read_bytes()
        messages = []
        paths[file_type].write_bytes(damage(content))
        for attempt in (lambda _: find_inputs(directory), readers.get(file_type, lambda path: read_scan(path.parent))):
            try:
                attempt(paths[file_type])
                messages.append(None)
            except InputError as error:
                messages.append(str(error))
        paths[file_type].write_bytes(content)
        assert all(str(directory) in message for message in filter(None, messages))
        return messages

    assert all(read_file(file_type, bytes) == [None, None] for file_type in FILE_TYPES)
    return read_file


@settings(max_examples=60)
@given(st.sampled_from(FILE_TYPES), st.integers(0, 940))
def test_readers_truncated_file_raises(read_damaged_file, file_type, retained_per_mille):
    assert read_damaged_file(file_type, lambda content: content[: len(content) * retained_per_mille // 1000 | 1])[1]


@settings(max_examples=120)
@given(st.sampled_from(FILE_TYPES), st.integers(0, 2**32))
def test_readers_damaged_file_is_read_or_raises_with_path(read_damaged_file, file_type, seed):
    def damage(content):
        rng = np.random.default_rng(seed)
        offset = rng.integers(128, len(content))
        byte_count = rng.choice([1, 2, 4, 30])
        return (
            content[:offset]
            + rng.choice([rng.bytes(byte_count), b"\xff" * byte_count, b"9" * byte_count])
            + content[offset + byte_count :]
        )

    assert len(read_damaged_file(file_type, damage)) == 2
