import numpy as np

from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from opentps_stfrue.synthesis.network_input import NetworkInput
from opentps_stfrue.synthesis.quality_control.image_quality import compute_quality_metrics


def test_quality_metrics_shading_that_network_removes_is_artefact_only_in_corrected_cbct(neck):
    true_hu = get_array_view(neck)
    shaded_hu = 0.7 * (true_hu + 1000) - 1000
    network_input = NetworkInput(
        box=(slice(None),) * 3,
        raw_hu=shaded_hu,
        cbct_hu=shaded_hu,
        body=true_hu > -500,
        bone=true_hu > 200,
        fov=np.ones(true_hu.shape, bool),
        spacing_mm=get_spacing_zyx(neck),
        centre_yx=(0, 0),
    )
    outputs_hu = (true_hu, 0 * true_hu, 0 * true_hu)
    assert compute_quality_metrics(network_input, true_hu, outputs_hu, is_corrected=False)["artefacts_hu"] == 0
    assert 270 < compute_quality_metrics(network_input, true_hu, outputs_hu, is_corrected=True)["artefacts_hu"] < 330
