import pytest

from opentps_stfrue.settings.options import AlignmentOptions, InputSources, MachineOptions
from opentps_stfrue.workflow.gui_session import patient_data
from opentps_stfrue.workflow.gui_session.selection import FormSelection
from tests.builders.opentps_patients import read_demo_data


@pytest.fixture(scope="session")
def select_suggested_inputs():
    """A function that returns the selection that the form starts with for a patient, with the generic machine."""

    def create_selection(patient, **fields):
        _, suggestions = patient_data.list_input_choices(patient, {})
        machine = MachineOptions(beam_model="generic", scanner="generic")
        return FormSelection(patient, InputSources(**suggestions), **{"machine": machine, "engine": "fast"} | fields)

    return create_selection


@pytest.fixture
def demo_selection(small_patient, select_suggested_inputs):
    patient = patient_data.create_opentps_patient("Demo phantom", read_demo_data(small_patient))
    return select_suggested_inputs(patient, alignment=AlignmentOptions(aligned=True))
