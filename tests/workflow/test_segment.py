import pytest

import opentps_stfrue as stfrue


def test_segment_full_disk_raises_and_leaves_no_output(small_patient, tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("isal.igzip.GzipFile.write", raise_disk_full)
    with pytest.raises(stfrue.InputError, match="No space left"):
        stfrue.segment(small_patient["pct"], out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
