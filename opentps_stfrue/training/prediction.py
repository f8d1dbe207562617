"""Prediction on a dataset's scans for calibration and evaluation, and the selection of patients that may be used."""

import numpy as np

from opentps_stfrue.datasets.dataset import ScanDataset, get_patient_hashes
from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.datasets.split import SplitRole, get_split_members
from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.runtime.serialization import compute_short_hash
from opentps_stfrue.synthesis.bundle.model_card import InputConfig
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.network_input import NoCommonTissueError
from opentps_stfrue.synthesis.prediction import SctEstimate, predict_network_only, predict_synthetic_ct

_MIN_DATASET_OVERLAP = 0.8
"""Two datasets count as the same one if they share this fraction of all their patients."""


def select_held_out_patients(
    dataset: ScanDataset, bundle: ModelBundle, role: SplitRole
) -> tuple[ScanDataset, list[str]]:
    """Select the patients who have `role` in the split.

    The split is the dataset's own, if it has one. Otherwise it is the bundle's, if the bundle was trained on this
    dataset, give or take a few patients. For any other dataset, every patient is selected.

    Returns:
        The selected patients, and the names of those who were left out because the bundle's split does not list them.
    """
    if dataset.split:
        return dataset.select_patients(get_split_members(dataset.split, role)), []
    roles_by_hash = {name_hash: name for name, hashes in bundle.card.split.items() for name_hash in hashes}
    roles = {patient: roles_by_hash.get(compute_short_hash(patient)) for patient in dataset.patients}
    new_patients = [patient for patient, patient_role in roles.items() if patient_role is None]
    shared_count = len(roles) - len(new_patients)
    if shared_count < _MIN_DATASET_OVERLAP * (len(roles_by_hash) + len(new_patients)):
        return dataset, []
    selected_patients = [patient for patient, patient_role in roles.items() if patient_role == role]
    return dataset.select_patients(selected_patients), new_patients


def resolve_input_config(dataset: ScanDataset, bundle: ModelBundle) -> InputConfig:
    """Return the bundle's input configuration, without shading correction if `dataset` lacks planning CTs."""
    input_config = bundle.card.input_config
    return input_config.copy_with_changes(
        uses_shading_correction=input_config.uses_shading_correction and dataset.has_planning
    )


def select_sample_site(bundle: ModelBundle, sample: TrainingSample) -> ModelBundle:
    """Return `bundle` with the calibration that a check would select for the body site of `sample`."""
    return bundle.select_site(sample.metadata.description.site, sample.detect_body_site())


def predict_sample(
    bundle: ModelBundle,
    input_config: InputConfig,
    sample: TrainingSample,
    report_progress: ProgressCallback = ignore_progress,
) -> SctEstimate:
    """Predict the synthetic CT as a check does, or with the network alone if there is no shading correction."""
    if not (sample.get_mask("scored") & sample.get_mask("fov")).any():
        raise InputError(
            f"{sample.metadata.patient}: none of the scan's scored voxels are in the crop. Use a larger `crop`.", "crop"
        )
    if not input_config.uses_shading_correction:
        return predict_network_only(bundle, sample.to_network_input(input_config), report_progress)
    return predict_with_planning_ct(bundle, sample, report_progress)[0]


def predict_with_planning_ct(
    bundle: ModelBundle, sample: TrainingSample, report_progress: ProgressCallback = ignore_progress
) -> tuple[SctEstimate, np.ndarray]:
    """Return the synthetic CT and the daily body mask as a check computes them, with the planning CT's priors."""
    input_config = bundle.card.input_config.copy_with_changes(uses_stale_priors=True)
    try:
        estimate, daily_body, _ = predict_synthetic_ct(
            bundle, sample.to_network_input(input_config), sample.get_hu("planning").astype("f4"), report_progress
        )
    except NoCommonTissueError:
        raise InputError(
            f"{sample.metadata.patient}: the synthetic CT and the planning CT have too little soft tissue in common. "
            "Train the model with more `steps`, or use more `slices`."
        ) from None
    return estimate, daily_body


def require_held_out_patient(
    bundle: ModelBundle, entry: DatasetEntry, sample: TrainingSample | None = None, is_test: bool = False
) -> None:
    """Raise an `InputError` if `bundle` was trained on the patient of `entry` or, if `is_test`, calibrated on them.

    Without `sample`, only the patient's names are compared, so no image has to be read.
    """
    patient_hashes = entry.name_hashes if sample is None else get_patient_hashes(entry, sample)
    remedy = "Leave the patient out, or rename the patient's directory if another person has the same name."
    if not patient_hashes.isdisjoint(bundle.card.training_hashes):
        raise InputError(f"{entry.patient}: {bundle.card.name} was trained on this patient. {remedy}")
    for calibration in bundle.card.calibrations if is_test else ():
        if not patient_hashes.isdisjoint(calibration.patient_hashes + calibration.alias_hashes):
            raise InputError(f"{entry.patient}: {bundle.card.name} was calibrated on this patient. {remedy}")
