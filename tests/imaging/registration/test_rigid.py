import pytest
import SimpleITK as sitk

from opentps_stfrue.imaging.field_of_view import compute_signal_hull
from opentps_stfrue.imaging.registration.rigid import RigidRegistration
from opentps_stfrue.imaging.registration.transforms import transform_to_matrix
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.synthesis.priors import segment_priors


@pytest.fixture(scope="module")
def self_registration():
    """The registration of the neck phantom to itself. Its vertebrae repeat every 22 mm."""
    ct, _ = create_neck_phantom(4.0)
    return RigidRegistration(ct, compute_signal_hull(ct), ct, segment_priors(ct).body)


@pytest.mark.parametrize("offset_mm", [-22, 22])
def test_search_longitudinally_match_on_wrong_vertebra_finds_true_match(self_registration, offset_mm):
    transform = self_registration.search_longitudinally(sitk.TranslationTransform(3, (0, 0, offset_mm)))
    assert transform_to_matrix(transform)[:3, 3] == pytest.approx([0, 0, 0], abs=1)
