"""Datasets of small phantoms, and the models that are trained on them. The files must not be changed."""

import shutil
from dataclasses import replace

import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.opentps_adapter.mcsquare.executable import SHIPPED_MCSQUARE_DIRECTORY
from opentps_stfrue.runtime.serialization import compute_short_hash
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.training.presets import PRESETS
from tests.builders.cohort import PATIENTS, VOXEL_MM, simulate_cohort, write_split_table
from tests.builders.machines import write_generic_beam_model


@pytest.fixture(scope="session")
def cohort(create_once):
    return create_once("cohort", simulate_cohort)


@pytest.fixture(scope="session")
def prepared_cohort(create_once, cohort):
    return create_once("prepared", lambda directory: stfrue.prepare(cohort, out=directory / "prepared").folder)


@pytest.fixture(scope="session")
def trained_model(create_once, prepared_cohort):
    def train_model(directory):
        return stfrue.train(prepared_cohort, out=directory / "trained", steps=60, batch=4, crop=32).folder

    return create_once("trained", train_model)


@pytest.fixture(scope="session")
def calibrated_model(create_once, trained_model, prepared_cohort):
    def calibrate_model(directory):
        return stfrue.calibrate(trained_model, prepared_cohort, out=directory / "calibrated", alpha=0.2).folder

    return create_once("calibrated", calibrate_model)


@pytest.fixture(scope="session")
def patients_by_role(trained_model):
    """The split that `trained_model` has drawn."""
    return {
        role: [patient for patient in PATIENTS if compute_short_hash(patient) in hashes]
        for role, hashes in load_bundle(trained_model).card.split.items()
    }


@pytest.fixture(scope="session")
def machine_arguments(create_once):
    """The fast engine on a variant of OpenTPS's generic machine.

    A check gives no verdict with the generic machine itself, and any other would need minutes of commissioning.
    """

    def write_machine(directory):
        scanner = shutil.copytree(SHIPPED_MCSQUARE_DIRECTORY / "Scanners" / "UCL_Toshiba", directory / "scanner")
        return {"beam_model": write_generic_beam_model(directory / "beam.txt"), "scanner": scanner}

    return create_once("research-machine", write_machine) | {"engine": "fast"}


@pytest.fixture(scope="session")
def dose_dataset(create_once, machine_arguments):
    """A dataset in the starter's domain. The calibration patient `p0` has structures, and `p2` also has a plan."""

    def write_dataset(directory):
        for patient, fat_loss_mm in (("p0", 0), ("p2", 2)):
            ct, masks = create_neck_phantom(VOXEL_MM, fat_loss_mm)
            masks["CTV"] = sitk.BinaryErode(masks["CTV"], (1, 1, 1), sitk.sitkCross)  # A small target needs few spots.
            (directory / "cts" / patient / "structures").mkdir(parents=True)
            sitk.WriteImage(ct, directory / "cts" / patient / "ct.nii.gz")
            for name, mask in masks.items():
                sitk.WriteImage(mask, directory / "cts" / patient / "structures" / f"{name}.nii.gz")
        ct_paths = sorted(directory.glob("cts/*/ct.nii.gz"))
        dataset = stfrue.simulate(ct_paths, out=directory / "dataset", site="head and neck").folder
        write_split_table(dataset, calibration=["p0"], test=["p2"])
        stfrue.make_plan(
            dataset / "p2" / "pct.nii.gz",
            dataset / "p2" / "structures",
            target="CTV",
            gantry_deg=[90],
            dose_gy=60,
            range_shifter="RS_Block",
            out=dataset / "p2" / "plan",
            **machine_arguments,
        )
        return dataset

    return create_once("dose-dataset", write_dataset)


@pytest.fixture(scope="session")
def check_arguments(dose_dataset, machine_arguments):
    """The arguments of a check of the patient `p2` of `dose_dataset`."""
    file_names = {"cbct": "cbct.nii.gz", "pct": "pct.nii.gz", "plan": "plan/plan.dcm", "structures": "structures"}
    return {option: dose_dataset / "p2" / name for option, name in file_names.items()} | machine_arguments


@pytest.fixture
def skip_preprocessing(prepared_cohort, monkeypatch):
    """Load each patient of `cohort` from `prepared_cohort`, and so save aligning and segmenting the images again."""
    dataset = open_dataset(prepared_cohort)
    samples = {entry.patient: sample for entry, sample in dataset.iterate_samples()}
    monkeypatch.setattr(
        "opentps_stfrue.datasets.preprocessing.preprocess_entry", lambda entry, *_: samples[entry.patient]
    )


@pytest.fixture
def skip_figures(monkeypatch):
    """Draw none of the figures of `train` and `evaluate`, which take longer than a short run itself."""
    for name in ("train.draw_training_curves", "evaluate.draw_evaluation_summary", "evaluate.draw_example_slices"):
        monkeypatch.setattr(f"opentps_stfrue.workflow.research.{name}", lambda *_: None)


@pytest.fixture
def shrink_diffusion_preset(monkeypatch):
    """A function that gives the small diffusion preset two sampling steps, `ema_decay` and other network settings."""

    def replace_preset(ema_decay=None, **network_settings):
        preset = PRESETS["fast-ddpm"]["small"]
        network_config = preset.network_config.copy_with_changes(sampling_step_count=2, **network_settings)
        preset = replace(preset, network_config=network_config, schedule=replace(preset.schedule, ema_decay=ema_decay))
        monkeypatch.setitem(PRESETS["fast-ddpm"], "small", preset)

    return replace_preset
