"""Finding a patient's files by their names, in a directory that is not a DICOM export."""

from pathlib import Path

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.imaging.image_io import get_image_suffix

IMAGE_ROLES = ("cbct", "ct", "pct", "mask")
"""The stems of the images: the CBCT, its reference CT, the planning CT and the mask of valid voxels."""

_IGNORED_PREFIXES = (".", "__MACOSX", "lost+found")


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories, except those that an archiver or a file system creates."""
    remedy = "Specify the directory that holds the patients' directories."
    with translate_read_errors(directory, "a dataset's directory", remedy):
        return sorted(
            path for path in directory.iterdir() if path.is_dir() and not path.name.startswith(_IGNORED_PREFIXES)
        )


def find_planning_files(directory: Path) -> dict[str, Path]:
    """Return the paths of "structures" and "plan", if `directory` has them.

    The structures are structures.dcm or a directory of masks. The plan is plan.dcm, or plan/plan.dcm as written by
    `stfrue plan`.
    """
    paths = {path.name.lower().removesuffix(".dcm"): path for path in sorted(directory.iterdir())}
    if "plan" in paths and paths["plan"].is_dir():
        paths["plan"] /= "plan.dcm"
    return {role: paths[role] for role in ("structures", "plan") if role in paths}


def find_image_files(directory: Path) -> dict[str, Path]:
    """Return the image file or DICOM subdirectory of each of `IMAGE_ROLES` that `directory` has."""
    with translate_read_errors(directory, "a directory", "Check its permissions."):
        paths = sorted(directory.iterdir())
    image_paths: dict[str, Path] = {}
    for path in paths:
        suffix = "" if path.is_dir() else get_image_suffix(path)
        role = None if suffix is None else path.name.lower().removesuffix(suffix)
        if role is None or role not in IMAGE_ROLES:
            continue
        if role in image_paths:
            raise InputError(
                f"{directory}: both {image_paths[role].name} and {path.name} could be its {role}. Remove one of them."
            )
        image_paths[role] = path
    return image_paths
