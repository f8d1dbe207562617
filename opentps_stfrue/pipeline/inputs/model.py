"""Loading the model bundle of a check. It is apart from `loading`, because it imports torch."""

from opentps_stfrue.errors import InputError
from opentps_stfrue.settings.paths import PathLike
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, load_bundle
from opentps_stfrue.synthesis.networks.base import InputMode


def load_model(model: PathLike) -> ModelBundle:
    """Load the bundle `model`, and raise an `InputError` unless its network reads the CBCT and it is calibrated."""
    bundle = load_bundle(model)
    if bundle.card.input_config.input_mode == InputMode.PRIORS:
        raise InputError(
            f"{model}: the model sees only the planning CT's masks, so it would show no change of the anatomy. "
            "Use a model that was trained with `inputs=cbct+seg`.",
            "model",
        )
    if bundle.card.calibration is None:
        raise InputError(
            f"{model}: the model has no bounds yet. Run stfrue calibrate on it, and use the resulting bundle.", "model"
        )
    return bundle
