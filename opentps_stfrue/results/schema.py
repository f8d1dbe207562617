"""The schema of `result.json`, format 1: one model for each section, and one record model for each command.

A field has a standard name, and its alias is the key that the file stores. Keys may be added to format 1 but never
removed, so a key that older results lack has a default, and an unknown key is preserved. The record of a
course is in `course_schema.py`.

Terms: the synthetic CT (sCT) is estimated from the daily cone-beam CT (CBCT), inside the CBCT's field of view (FOV).
The lower and upper CTs are the bounds of its HU intervals. WET is water-equivalent thickness. Doses are in Gy(RBE)
for the whole course, and positions are DICOM patient coordinates (x, y, z).

The *priors* are the body and bone masks that the network receives. They are *stale* if they come from an earlier CT, as
in a check, and not from the true CT of the same day. A model's *calibration* is conformal: it scales the intervals so
that they miss a stated fraction of the true values. The *scanner table* converts the planning CT's HU to density. A
*research plan* is one that `stfrue plan` made. A DVH is a dose-volume histogram.
"""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from opentps_stfrue.analysis.summary import describe_hot_spot

type Vector = Annotated[tuple[float, ...], Field(min_length=3, max_length=3)]


class Section(BaseModel):
    """A JSON object in `result.json`."""

    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True, defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the plain JSON of this section, with only the keys that it was created or loaded with."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class InputsSection(Section):
    """The source of each input: a path, or a description of an object. Each command has only some of them."""

    cbct: str | None = None
    planning_ct: Annotated[str | None, Field(alias="pct")] = None
    ct: str | None = None
    plan: str | None = None
    structures: str | None = None
    registration: Annotated[str | None, Field(alias="reg")] = None
    """The file with the rigid transform between the CBCT and the planning CT."""
    site_file: Annotated[str | None, Field(alias="site")] = None
    """The TOML file with the clinic's default options."""
    beam_model: str | None = None
    scanner: str | None = None
    """The directory of the scanner table. It describes the planning CT's scanner, not the CBCT's."""
    planned_dose: str | None = None
    """The planning system's dose, for `PlannedDoseCheckSection`."""
    goals: str | None = None
    cbct_structures: str | None = None
    """Structures that were drawn on the CBCT, and replace those of the planning CT."""
    export_directory: Annotated[str | None, Field(alias="folder")] = None
    """The patient's DICOM export, from which the other inputs were selected."""
    image: str | None = None
    images: tuple[str, ...] = ()
    dataset: str | None = None
    model: str | None = None
    fine_tune: str | None = None
    """The model bundle from which training started."""


class SettingsSection(Section):
    """The options of a clinical command, by keyword. Those of a research command are in `model_extra`."""

    model: str | None = None
    """The directory of the model bundle, or "starter" for the one in the package."""
    segmentation: str | None = None
    """The method that segmented the priors."""
    aligned: bool | None = None
    """Whether the user confirmed that the CBCT shows the treatment position."""
    couch_shift: tuple[float, ...] | None = None
    """Three shifts in mm, then the rotations in degrees."""
    match_on: str | None = None
    """The structure or mask on which the CBCT was registered."""
    engine: str | None = None
    anchor: bool | None = None
    """The user's choice for `DoseSection.is_anchored`, or None for the automatic choice."""
    primaries: int | None = None
    """The requested number of simulated protons for each dose, or None for the default."""
    contours: str | None = None
    """How the planning structures were propagated to the treatment day."""
    deform_targets: bool | None = None
    cross_check: bool | None = None
    """Whether the CT of `dose` is the planning CT, so that its dose is compared with the planned dose."""
    target: str | None = None
    """The structure for which a research plan was made, with the prescription `dose_gy`."""
    gantry_deg: tuple[float, ...] | None = None
    dose_gy: float | None = None
    fractions: int | None = None
    range_shifter: bool | str | None = None


class PatientIdentitySection(Section):
    """The patient's DICOM attributes. Only a result that was made with `show_patient` has them."""

    name: str
    patient_id: Annotated[str, Field(alias="id")]
    birth_date: str


class PixelSizeSection(Section):
    """The range of in-plane pixel sizes of a set of scans."""

    smallest_mm: float
    largest_mm: float


class NetworkInputSection(Section):
    """The input that the network was trained with."""

    input_mode: Annotated[str, Field(alias="inputs")]
    """`cbct`, `seg` for the priors, or `cbct+seg`."""
    uses_stale_priors: Annotated[bool, Field(alias="stale_priors")]
    uses_shading_correction: Annotated[bool, Field(alias="harmonised")]
    """Whether the CBCT was corrected and completed with the planning CT."""
    is_guided: Annotated[bool, Field(alias="guided")] = False
    """Whether the network also sees the adjacent slices and, with shading correction, the deformed planning CT."""
    crop_size: Annotated[int | None, Field(alias="crop")] = None
    """The side of the centre crop in pixels, or None for whole slices."""
    pixel_size_range: Annotated[PixelSizeSection | None, Field(alias="pixels")] = None


class CalibrationDomainSection(Section):
    """What the scans on which the bounds were calibrated have in common. None means unknown or not common."""

    scanner: str | None
    """The model name of the CBCT scanner."""
    kvp: float | None
    """The tube voltage."""
    protocol: str | None
    """The name of the acquisition protocol."""
    body_site: Annotated[str | None, Field(alias="site")]
    has_unnamed_protocol: Annotated[bool, Field(alias="unnamed_protocol")] = False
    """Whether no scan names its protocol."""
    has_real_scans: Annotated[bool, Field(alias="real_scans")]
    """Whether no scan was simulated."""
    uses_stale_priors: Annotated[bool, Field(alias="stale_priors")]
    uses_shading_correction: Annotated[bool, Field(alias="harmonised")]
    has_whole_scans: Annotated[bool, Field(alias="whole_scans")] = True
    """Whether the scans were neither cropped nor reduced to a few slices."""
    pixel_size_range: Annotated[PixelSizeSection | None, Field(alias="pixels")] = None
    worst_quality_metrics: Annotated[dict[str, float], Field(alias="signs")] = {}
    """The largest value among the scans of each of `SynthesisSections.quality_metrics`."""


class DoseCalibrationSection(Section):
    """The patients on whom the intervals of the DVH metrics were calibrated."""

    patient_count: Annotated[int, Field(alias="patients")]
    research_patient_count: Annotated[int, Field(alias="research_plans")]
    """The number of patients who had only research plans."""
    engine: str
    """The dose engine of the calibration."""
    heterogeneous_patient_count: Annotated[int | None, Field(alias="heterogeneous_plans")] = None
    """The number of patients with a beam through lung, metal or an edge beyond the fast engine's limits."""


class ModelSection(Section):
    """The model bundle. The fields from `method` on describe its calibration, which a newly trained model lacks."""

    name: str
    weights_sha256: str
    network: str
    """The name of the network's architecture."""
    network_input: Annotated[NetworkInputSection, Field(alias="trained_with")]
    method: str | None = None
    """The conformal method of the HU bounds."""
    alpha: float | None = None
    """The fraction of true values that the intervals may miss."""
    factor: float | None = None
    """The bounds lie `factor` × the network's own error estimate + `margin_hu` from the sCT."""
    margin_hu: float | None = None
    """The constant part of that distance, or None if the bundle has a margin for each pixel position."""
    tissue_multipliers: Annotated[tuple[float, ...], Field(alias="widening")] = ()
    """The factors on the interval's width in air, fat, soft tissue and bone."""
    map_sha256: str | None = None
    """The checksum of the file with the margins by pixel position, if the bundle has one."""
    has_equal_slice_counts: Annotated[bool | None, Field(alias="equal_slices")] = None
    """Whether every calibration patient contributed the same number of slices, as some methods require."""
    coverage_range: tuple[float, float] | None = None
    """The 5th and 95th percentiles, over possible calibration sets, of the fraction of true values inside the bounds.
    None if there were enough patients for that fraction to vary little."""
    domain: CalibrationDomainSection | None = None
    range_factor: float | None = None
    """Like `factor`, for the separate bounds on the proton range. None if those are not calibrated."""
    dose_calibration: Annotated[DoseCalibrationSection | None, Field(alias="dose")] = None
    calibration_patient_count: Annotated[int | None, Field(alias="calibration_patients")] = None
    out_of_domain_reasons: Annotated[tuple[str, ...], Field(alias="outside_domain")] = ()
    """Why the bounds are only indicative for this CBCT."""


class SetupOffsetSection(Section):
    """A rigid displacement of the patient, along and around the x, y and z axes."""

    shift_mm: Vector
    rotation_deg: Vector


class AlignmentSection(Section):
    """How the CBCT was aligned with the planning CT."""

    source: str
    """`treatment match`, `as scanned` or `our registration`."""
    basis: Annotated[str, Field(alias="by")]
    """`registration file` or `couch shift` for a treatment match, or the region of our registration, or ""."""
    is_confirmed: Annotated[bool, Field(alias="confirmed")]
    """Whether the user confirmed that the CBCT shows the treatment position."""
    applied: SetupOffsetSection
    """The offset that the alignment removed."""
    residual: SetupOffsetSection
    """The offset that a further registration would remove."""


class SoftTissueSection(Section):
    """The self-check: how well the sCT and the CBCT agree with the planning CT. Each correlation is at most 1."""

    bias_hu: float
    """The median of the sCT minus the planning CT, where both show soft tissue."""
    regional_hu: float
    """The median, over 40 mm regions, of the absolute bias in each region. It measures residual shading."""
    shared_fraction: Annotated[float, Field(alias="shared")]
    """The fraction of the planning CT's soft tissue in the FOV where the sCT is within 400 HU of the planning CT."""
    correlation: float
    """The concordance of the shading-corrected CBCT, not of the sCT, with the planning CT over the FOV."""
    bone_match: float | None = None
    """The correlation of small blocks of the planning CT's bone with the CBCT, each at its best shift."""
    detail_correlation: float | None = None
    """The correlation of the CBCT's fine detail with the deformed planning CT's, or 1 if the model deforms none."""


class SkinDisplacementSection(Section):
    """Percentiles of the skin's outward displacement in mm. They are None if the CBCT shows no skin."""

    p5: float | None
    median: float | None
    p95: float | None


class AnatomySection(Section):
    """The anatomical changes from the planning CT to the sCT."""

    skin_displacement_mm: Annotated[SkinDisplacementSection, Field(alias="skin_mm")]
    new_gas_cc: float
    """The volume that was tissue or fluid, and is now gas or lung."""
    filled_gas_cc: float
    """The volume that was gas or lung, and is now tissue or fluid."""
    denser_cc: float
    """The volume of other tissue whose smoothed CT number rose by over 40 HU."""
    lighter_cc: float
    """The volume of other tissue whose smoothed CT number fell by over 40 HU."""


class MatterChangeSection(Section):
    """The change of matter outside the patient, such as a bolus or a mask."""

    added_cc: Annotated[float, Field(alias="added")]
    removed_cc: Annotated[float, Field(alias="removed")]


class BodyVolumeSection(Section):
    """The volume of the body inside the FOV."""

    planning_cc: Annotated[float, Field(alias="planning")]
    daily_cc: Annotated[float, Field(alias="today")]


class OverrideSection(Section):
    """A structure that overrides the CT's density."""

    structure: str
    role: str
    """`couch`, `bolus`, `device`, `implant` or `tissue`."""
    scope: Annotated[str, Field(alias="applied_to")]
    """`all` CTs, the `planning` CT, or `none`."""
    reason: Annotated[str, Field(alias="why")]
    """Why the override has that scope."""
    material_description: Annotated[str, Field(alias="stated")]
    """The property that the structure set states, such as "relative mass density 1.2"."""
    hu: float | None
    """The CT number that represents the material in the scanner table, or None if there is no usable material."""
    relative_stopping_power: Annotated[float | None, Field(alias="rsp")]
    volume_cc: float
    """The volume of the structure as drawn."""
    applied_cc: dict[str, float]
    """The overridden volume in each CT, by CT role: `planning`, `sct`, `lower` or `upper`."""


class TableExcessSection(Section):
    """The voxels of one CT that lie above the last entry of the scanner table."""

    highest_hu: float
    volume_cc: float


class ScannerTableSection(Section):
    """The extent of the scanner table, beyond which densities are extrapolated."""

    last_hu: float
    excess_by_ct: Annotated[dict[str, TableExcessSection], Field(alias="beyond")]
    """By CT role, for each CT that has voxels above `last_hu`."""


class PlannedDoseCheckSection(Section):
    """The recalculated dose on the planning CT against the dose that the planning system states."""

    source: str
    """The file that states the dose."""
    location: Annotated[str, Field(alias="where")]
    """The compared region as a phrase, such as "at its reference point"."""
    stated_gy: float
    calculated_gy: Annotated[float, Field(alias="ours_gy")]
    standard_error_gy: Annotated[float, Field(alias="error_gy")]
    """The Monte Carlo standard error of `calculated_gy`."""
    is_target_mean: bool
    """Whether `stated_gy` is the high-dose mean of an RT Dose, and not a point dose or a prescription."""
    deviation: float
    """`calculated_gy / stated_gy - 1`."""


class DoseSection(Section):
    """How the doses were calculated."""

    meaning: str
    """A phrase that states the unit of the doses and what they represent."""
    rbe: float
    """The constant relative biological effectiveness that the doses include."""
    fraction_count: Annotated[int, Field(alias="fractions")]
    group_fraction_counts: Annotated[tuple[int, ...], Field(alias="fraction_groups")]
    """The number of fractions in each of the plan's DICOM fraction groups."""
    patient_positions: Annotated[tuple[str, ...], Field(alias="positions")]
    """The beams' distinct DICOM patient positions, such as HFS for head first, supine."""
    engine: str
    is_anchored: Annotated[bool, Field(alias="anchored")]
    """Whether a reference engine calculated the planning dose, and `engine` only the changes from it."""
    anchor_engine: str | None = "mcsquare"
    """That reference engine, if `is_anchored`. Results without this key were anchored to MCsquare."""
    primaries: int
    """The number of simulated protons in the planning dose, or 0 for a deterministic engine."""
    voxel_mm: Vector
    noise_percent: dict[str, float]
    """The standard error of one voxel in the high-dose region, by CT role."""
    planned_dose_check: Annotated[PlannedDoseCheckSection | None, Field(alias="cross_check")]


class PlanSection(Section):
    """The research plan that `plan` made."""

    meaning: str
    """A phrase that states the unit of the doses and what they represent."""
    spot_count: Annotated[int, Field(alias="spots")]
    target_metrics_gy: Annotated[dict[str, float], Field(alias="target_gy")]
    """The target's DVH metrics, by name."""


class ReasonsSection(Section):
    """Why the check is not assessable, and why its intervals are only indicative."""

    not_assessable: Annotated[tuple[str, ...], Field(alias="not assessable")]
    uncalibrated: tuple[str, ...]


class MetricSection(Section):
    """One DVH metric of a structure on the planning CT and on the sCT, in `unit`. An unknown value is None."""

    structure: str
    metric: str
    """The metric's name, such as "D95"."""
    unit: str
    unassessable_reason: Annotated[str | None, Field(alias="not_assessable")] = None
    planning: float | None
    sct: float | None
    noise: float | None
    """The standard error of `change`."""
    interval_low: float | None
    """The lower limit of the interval around `sct`."""
    interval_high: float | None

    @property
    def change(self) -> float | None:
        return None if self.sct is None or self.planning is None else self.sct - self.planning


class GoalSection(MetricSection):
    """A clinical goal, its metric and its verdict."""

    goal: str
    """The text of the goal."""
    limit: float
    """The goal's minimum or maximum, in `unit`."""
    planning_passes: bool
    """Whether the value on the planning CT satisfies the limit."""
    estimate_passes: bool
    """Whether the value on the sCT satisfies the limit, regardless of its interval."""
    verdict: str
    """The outcome of comparing the whole interval with the limit, such as `met`, `not met` or `uncertain`."""


class StructureSection(Section):
    """One structure on the treatment day."""

    file: str
    """The path of its mask, relative to the result directory."""
    verdict: str
    unassessable_reason: Annotated[str | None, Field(alias="not_assessable")] = None
    propagation_method: Annotated[str, Field(alias="contour")]
    """`fixed`, `rigid`, `deformed` or `drawn on the CBCT`."""
    displacement_mm: float | None = None
    """The length of `shift_mm`."""
    shift_mm: Vector | None = None
    """How far the structure moved from its position on the planning CT."""
    is_displaced_ptv: Annotated[bool | None, Field(alias="spends_margin")] = None
    """Whether this is a planning target volume that moved, and so demands its margin on top of the set-up error."""
    position_description: Annotated[str | None, Field(alias="position")] = None
    """The propagation as a phrase, such as "rigid, moved 3.2 mm"."""
    volume_cc: float
    """The volume inside the daily body, over which the metrics are calculated."""
    outside_body_cc: float
    """The volume outside the daily body, which the metrics omit."""
    outside_fov_cc: float
    """The part of `volume_cc` outside the FOV."""
    outside_image_cc: float
    """The volume outside the planning CT."""
    outside_dose_grid_cc: float
    """The part of `volume_cc` that is far from all beams, and counts with zero dose."""


class HotSpotSection(Section):
    """The highest dose on the sCT, the structures that contain it, and the highest dose on the planning CT."""

    dose_gy: float
    position_mm: Vector
    structures: tuple[str, ...]
    planning_dose_gy: float
    is_smoothed: bool
    """Whether the dose on the sCT was smoothed against Monte Carlo noise before its maximum was found."""

    def __str__(self) -> str:
        return describe_hot_spot(
            self.dose_gy, self.position_mm, self.structures, self.planning_dose_gy, self.is_smoothed
        )


class BeamSection(Section):
    """What one beam crosses. Means and fractions are weighted by the spots' monitor units (MU)."""

    name: str
    gantry_deg: float
    couch_deg: float
    outside_fov_path_mm: Annotated[float, Field(alias="filled_mean_mm")]
    """The mean path through tissue outside the FOV, which is filled in from the planning CT."""
    outside_fov_mu_fraction: Annotated[float, Field(alias="filled_share")]
    """The fraction that crosses over 5 mm of that tissue."""
    unscanned_mu_fraction: Annotated[float, Field(alias="unscanned_share")]
    """The fraction that crosses matter beyond the edge of the planning CT."""
    wet_change_mm: float
    """The mean WET change from the planning CT to the sCT, up to where a spot was planned to stop."""
    significant_change_mu_fraction: Annotated[float | None, Field(alias="surely_changed_share")]
    """The fraction whose WET change exceeds 3 mm throughout its interval, or None without proton range bounds."""


class GammaSection(Section):
    """The gamma pass rate of the dose on the sCT against the dose on the planning CT."""

    dose_percent: int | float
    """The test's dose tolerance, as a percentage of the highest planning dose."""
    distance_mm: int | float
    """The test's distance to agreement."""
    pass_percent: float


class SynthesisSections(Section):
    """The top-level keys that describe an sCT."""

    model: ModelSection
    alignment: AlignmentSection
    soft_tissue: SoftTissueSection
    quality_metrics: Annotated[dict[str, float], Field(alias="signs")]
    """Measures of the CBCT's image quality in HU, such as `noise_hu`. A larger value is worse."""
    anatomy: AnatomySection
    matter_change: Annotated[MatterChangeSection | None, Field(alias="matter_change_cc")] = None
    doubtful_regions: tuple[str, ...] = ()
    """A phrase for each region whose HU the CBCT does not determine, such as "streaks in slices 31 to 35"."""
    body_fraction_in_fov: Annotated[float, Field(alias="body_in_fov")]
    """The fraction of the sCT's body inside the FOV. The rest is filled in from the planning CT."""
    body_volume_in_fov: Annotated[BodyVolumeSection, Field(alias="body_in_fov_cc")]


class DensitySections(Section):
    """The top-level keys that describe the densities that the dose engine received."""

    overrides: tuple[OverrideSection, ...]
    scanner_table: ScannerTableSection


class AssessmentSections(Section):
    """The top-level keys that hold the findings of a check."""

    verdict: str
    """The verdict on the whole plan, which reports show as the answer."""
    reasons: ReasonsSection
    goals: tuple[GoalSection, ...]
    targets: tuple[MetricSection, ...]
    """The D95 of each target."""
    structures: dict[str, StructureSection]
    high_dose_gy: float | None = None
    """The mean dose on the planning CT in its high-dose region."""
    hot_spot: HotSpotSection | None = None
    beams: tuple[BeamSection, ...]
    gammas: Annotated[tuple[GammaSection, ...], Field(alias="gamma")]


class ResultRecord(Section):
    """The keys of every command. `segment`, `simulate` and `calibrate` have no others."""

    format_version: int
    command: str
    created: str
    """The time in ISO 8601."""
    versions: dict[str, str]
    """The versions of Python and of the main packages, by name."""
    model: ModelSection | None
    seed: int | None
    inputs: InputsSection
    settings: SettingsSection
    timings_s: dict[str, float]
    """The duration of each step, by its name."""
    warnings: tuple[str, ...]
    patient: PatientIdentitySection | None = None


class SynthesisRecord(SynthesisSections, ResultRecord):
    """The record of `synthesize`."""

    model: ModelSection
    selected_inputs: Annotated[dict[str, str], Field(alias="chosen")]
    """A description of each input that was selected from an export, by its key in `inputs`."""


class CheckRecord(AssessmentSections, DensitySections, SynthesisRecord):
    """The record of `check` and `demo`."""

    dose: DoseSection


class DoseRecord(DensitySections, ResultRecord):
    """The record of `dose`."""

    dose: DoseSection


class PlanRecord(DensitySections, ResultRecord):
    """The record of `plan`."""

    plan: PlanSection


class PreparationRecord(ResultRecord):
    """The record of `prepare`."""

    patient_count: Annotated[int, Field(alias="patients")]
    scan_count: Annotated[int, Field(alias="scans")]


class TrainingRecord(ResultRecord):
    """The record of `train`."""

    patient_counts: Annotated[dict[str, int], Field(alias="patients")]
    """By split."""
    resumed_at_step: int
    """The step at which an interrupted training continued, or 0."""
    step_duration_s: Annotated[float, Field(alias="step_s")]
    """The mean duration of a training step."""
    loading_time_fraction: Annotated[float, Field(alias="loading_share")]
    """The fraction of the training time that was spent loading batches."""
    last_curve_point: Annotated[dict[str, int | float | None], Field(alias="last")]
    """The last row of the learning curve, by column."""


class EvaluationRecord(ResultRecord):
    """The record of `evaluate`."""

    patient_count: Annotated[int, Field(alias="patients")]
    cbct_provenance: Annotated[str, Field(alias="cbct")]
    """A phrase that says whether the CBCTs are real or simulated."""
    priors_description: Annotated[str, Field(alias="priors")]
    """A phrase that says from which CT the priors come."""


class PaperRecord(ResultRecord):
    """The record of `paper`, which reproduces the publication that the plugin implements (docs/paper.md)."""

    patient_counts: Annotated[dict[str, int], Field(alias="patients")]
    """By split."""
    cbct_provenance: Annotated[str, Field(alias="cbct")]
    """A phrase that says whether the CBCTs are real or simulated."""
    estimated_duration_s: Annotated[int, Field(alias="expected_s")]
    """The run time that was predicted before training started."""
