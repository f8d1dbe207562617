"""`stfrue simulate`: creating a dataset of simulated treatment days from plain CTs."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from threading import Event

import numpy as np
import SimpleITK as sitk
import tomli_w

from opentps_stfrue.datasets.preprocessing import compute_patient_fingerprints
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.errors import InputError, require_at_least
from opentps_stfrue.imaging.directory_layout import find_planning_files
from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from opentps_stfrue.imaging.image_io import get_image_suffix
from opentps_stfrue.imaging.scan import Scan, require_hounsfield
from opentps_stfrue.imaging.sidecar import ScanSidecar
from opentps_stfrue.imaging.structures.rasterisation import read_mask_directory
from opentps_stfrue.results.directory import Written, create_result_directory, make_file_names
from opentps_stfrue.results.images import write_images
from opentps_stfrue.results.record import create_record
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.paths import PathLike, require_readable_path, validate_output_directory
from opentps_stfrue.simulation.treatment_day import TreatmentDay, simulate_day
from opentps_stfrue.synthesis.segmentation import require_body, segment_body


def simulate(
    images: Sequence[PathLike],
    *,
    out: PathLike,
    scans: int = 1,
    site: str | None = None,
    seed: int = 0,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> Written:
    """Write a dataset with one patient for each CT.

    Each CT is the anatomy of the treatment day. The CBCT and the planning CT are simulated from it.

    Args:
        images: The path of one CT for each patient.
        out: A new or empty output directory.
        scans: The number of treatment days for each patient.
        site: The body site, which is recorded with each scan.
        seed: The seed of every random choice.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The directory of the dataset, and its record.

    Raises:
        InputError: An input or an option cannot be used.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    validate_output_directory(out)
    require_at_least(1, scans=scans, images=len(images))
    require_at_least(0, seed=seed)
    patients = _name_patients([require_readable_path(image) for image in images])
    paths_by_fingerprint: dict[str, Path] = {}
    record = create_record(
        "simulate", run, inputs={"images": list(map(str, images))}, settings={"scans": scans, "site": site}, seed=seed
    )
    with create_result_directory(out, record) as directory, run.track_step(Step.SIMULATE) as report_progress:
        for patient_index, (patient, (source, path)) in enumerate(patients.items()):
            ct = require_hounsfield(read_scan(path))
            require_body(segment_body(get_array_view(ct.image), get_spacing_zyx(ct.image)), path)
            fingerprints = tuple(sorted(compute_patient_fingerprints(ct)))
            _register_fingerprints(fingerprints, path, paths_by_fingerprint)
            sidecar = ScanSidecar(source=source, site=site, fingerprints=fingerprints)
            masks = read_adjacent_structures(path, ct)
            for scan_index in range(scans):
                report_progress((patient_index + scan_index / scans) / len(patients))
                day = simulate_day(ct.image, create_scan_rng(source, scan_index, seed), structures=masks)
                write_day(day, directory / patient / (f"scan-{scan_index + 1}" if scans > 1 else ""), sidecar)
    return Written(Path(out), record)


def read_adjacent_structures(ct_path: Path, ct: Scan) -> dict[str, sitk.Image]:
    """Return the masks of the structures beside a CT whose file is named `ct`, as in a dataset. Others have none."""
    if ct_path.name.lower().partition(".")[0] != "ct":
        return {}
    path = find_planning_files(ct_path.parent).get("structures")
    if path is None:
        return {}
    contours = read_mask_directory(path) if path.is_dir() else read_structure_set(path)
    return {structure.name: structure.to_image(ct.image) for structure in contours.rasterise_structures(ct).structures}


def create_scan_rng(source: str, scan_index: int, seed: int = 0) -> np.random.Generator:
    """Return the random generator of one scan, which does not depend on the other patients or scans."""
    return np.random.default_rng([zlib.crc32(source.encode()), scan_index, seed])


def write_day(day: TreatmentDay, directory: Path, sidecar: ScanSidecar) -> None:
    """Write the images, the structures and the `scan.toml` of a simulated day into the new `directory`."""
    (directory / ("structures" if day.structures else "")).mkdir(parents=True)
    masks = {f"structures/{stem}": day.structures[name] for name, stem in make_file_names(day.structures).items()}
    write_images(directory, Scan(day.images["ct"], str(directory)), day.images | masks)
    description = sidecar.merge_with_defaults(day.description).model_dump(exclude_none=True)
    (directory / "scan.toml").write_text(tomli_w.dumps(description), encoding="utf-8")


def _register_fingerprints(fingerprints: Sequence[str], path: Path, paths_by_fingerprint: dict[str, Path]) -> None:
    """Add the fingerprints of the CT at `path`, unless they show that an earlier CT is of the same patient."""
    for fingerprint in fingerprints:
        first_path = paths_by_fingerprint.setdefault(fingerprint, path)
        if first_path != path:
            raise InputError(
                f"{path}: the CT has the voxels or the Patient ID of {first_path}. Specify one CT for each patient."
            )


def _name_patients(paths: Sequence[Path]) -> dict[str, tuple[str, Path]]:
    """Map each patient's name to the source name and the path of the CT.

    Both `cohort/p1/ct.nii.gz` and `cohort/p1.nii.gz` give the patient `p1` and the source `cohort/p1`.
    """
    patients: dict[str, tuple[str, Path]] = {}
    for path in paths:
        *parents, file_name = path.absolute().parts[-3:]
        stem = file_name[: len(file_name) - len(get_image_suffix(path) or "")]
        source_parts = parents if stem.lower() in ("ct", "pct", "image", "dicom") else [*parents[1:], stem]
        patient = source_parts[-1].lstrip(".") or "patient"
        if patient in patients:
            raise InputError(
                f"{path}: the patient would be named {patient}, as is that of {patients[patient][1]}. Rename one."
            )
        patients[patient] = "/".join(source_parts), path
    return patients
