"""The part of result.json that `synthesize` and `check` share: the inputs, the settings and the synthetic CT."""

from collections.abc import Mapping
from typing import Any

from opentps_stfrue.pipeline.inputs.alignment_source import get_alignment_settings
from opentps_stfrue.pipeline.inputs.case import PatientCase
from opentps_stfrue.pipeline.synthetic_ct import SynthesisOutput
from opentps_stfrue.results.model_section import create_model_section
from opentps_stfrue.results.record import Record, create_record
from opentps_stfrue.results.redaction import redact_record
from opentps_stfrue.results.schema import Section
from opentps_stfrue.results.sections import create_alignment_section, create_synthesis_sections
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.options import CheckRequest


def create_synthesis_record(
    command: str,
    request: CheckRequest,
    case: PatientCase,
    synthesis: SynthesisOutput,
    run: RunContext,
    *section_groups: Section,
    sources: Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
    **keys: Any,
) -> Record:
    """Create the record of `command`, without the patient's identity unless `request` asks for it.

    Args:
        command: The name of the command.
        request: Supplies the settings of the synthesis and the alignment.
        case: Supplies the paths of the inputs.
        synthesis: Supplies the sections on the model, the alignment and the anatomy.
        run: Supplies the timings and warnings.
        *section_groups: Further groups of sections.
        sources: Further entries of `inputs`.
        settings: Further entries of `settings`.
        **keys: Further top-level entries.
    """
    record = create_record(
        command,
        run,
        *section_groups,
        _create_sections(synthesis),
        inputs={**_get_case_sources(case), "site": request.site_file, **(sources or {})},
        chosen=case.inputs.chosen,
        settings={
            "model": request.synthesis.model,
            "segmentation": request.synthesis.segmentation.value,
            **get_alignment_settings(request.alignment),
            **(settings or {}),
        },
        **keys,
    )
    return redact_record(record, request.output.show_patient, *case.patient_tags, labels=case.labels)


def _get_case_sources(case: PatientCase) -> dict[str, str | None]:
    loaded_inputs = {"cbct": case.cbct, "pct": case.planning_ct, "plan": case.plan, "structures": case.structure_set}
    sources = {role: loaded.source for role, loaded in loaded_inputs.items() if loaded is not None}
    return {**sources, "reg": None if case.inputs.reg is None else str(case.inputs.reg)}


def _create_sections(synthesis: SynthesisOutput) -> Section:
    alignment = synthesis.alignment
    return create_synthesis_sections(
        model=create_model_section(synthesis.model_card, synthesis.out_of_domain_reasons),
        alignment=create_alignment_section(
            alignment.source, alignment.basis, alignment.is_confirmed, alignment.applied, alignment.residual
        ),
        agreement=synthesis.soft_tissue_agreement,
        quality_metrics=synthesis.quality_metrics,
        changes=synthesis.anatomical_changes,
        matter_change_cc=synthesis.matter_change_cc,
        doubtful_regions=synthesis.doubtful_regions,
        planning_body=synthesis.reference.priors.body,
        daily_body=synthesis.body,
        fov=synthesis.fov,
    )
