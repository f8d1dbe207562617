"""Loading and saving a model bundle.

A bundle is a directory with `bundle.json` (the model card), `weights.safetensors` and, if its bounds have a margin for
each pixel position, `margins.safetensors`. The card holds the checksums of the other two files.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Self

import safetensors.torch
import torch

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.synthesis.bundle.margin_map import MarginMap
from opentps_stfrue.synthesis.bundle.migration import migrate_card
from opentps_stfrue.synthesis.bundle.model_card import FORMAT_VERSION, STARTER_DIRECTORY, ModelCard
from opentps_stfrue.synthesis.networks.base import TranslationNetwork, select_device

_CARD_FILE_NAME = "bundle.json"
_WEIGHTS_FILE_NAME = "weights.safetensors"
_MARGINS_FILE_NAME = "margins.safetensors"
_REMEDY = "Copy the bundle again, or use `model=starter`."


@dataclass(frozen=True)
class ModelBundle:
    """A trained network with its model card and, after a per-pixel calibration, each position's HU margin."""

    card: ModelCard
    network: TranslationNetwork
    margin_map: MarginMap | None = None

    def select_site(self, *sites: str | None) -> Self:
        """Return the bundle with the calibration of a body site, as `ModelCard.select_site` selects it."""
        return replace(self, card=self.card.select_site(*sites))


def load_bundle(model: str | PathLike[str]) -> ModelBundle:
    """Load the bundle in the directory `model`, or the installed one for "starter", ready for prediction."""
    directory = STARTER_DIRECTORY if model == "starter" else Path(model)
    card = _read_card(directory)
    with translate_read_errors(directory / _WEIGHTS_FILE_NAME, "network weights", _REMEDY):
        weights = _read_tensors(directory / _WEIGHTS_FILE_NAME, card.weights_sha256)
        network = card.network_config.build_network(card.input_config.input_mode)
        network.load_state_dict(weights)
    margin_map = None
    if card.calibration and card.calibration.margin_hu is None:
        with translate_read_errors(directory / _MARGINS_FILE_NAME, "bounds by pixel", _REMEDY):
            tensors = _read_tensors(directory / _MARGINS_FILE_NAME, card.calibration.map_sha256)
            margin_map = MarginMap(tensors["margin_hu"].numpy(), tensors["seen"].numpy())
    network.to(select_device(), memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    return ModelBundle(card, network, margin_map)


def save_bundle(bundle: ModelBundle, directory: Path) -> ModelCard:
    """Write `bundle` to `directory`, and return the card as written, with its checksums."""
    directory.mkdir(parents=True, exist_ok=True)
    weights_sha256 = _write_tensors(directory / _WEIGHTS_FILE_NAME, bundle.network.state_dict())
    card = bundle.card.copy_with_changes(weights_sha256=weights_sha256)
    if card.calibration and bundle.margin_map:
        tensors = {
            "margin_hu": torch.tensor(bundle.margin_map.margin_hu),
            "seen": torch.tensor(bundle.margin_map.calibrated_mask),
        }
        map_sha256 = _write_tensors(directory / _MARGINS_FILE_NAME, tensors)
        card = card.copy_with_changes(calibration=card.calibration.copy_with_changes(map_sha256=map_sha256))
    (directory / _CARD_FILE_NAME).write_text(card.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return card


def _read_card(directory: Path) -> ModelCard:
    with translate_read_errors(directory / _CARD_FILE_NAME, "a model bundle", _REMEDY):
        document = json.loads((directory / _CARD_FILE_NAME).read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory}: the bundle has a newer format ({document['format_version']}) than the installed release "
                f"reads (up to {FORMAT_VERSION}). Upgrade opentps-stfrue."
            )
        return ModelCard.parse(migrate_card(document))


def _read_tensors(path: Path, expected_sha256: str | None) -> dict[str, torch.Tensor]:
    """Read a safetensors file, which must have the checksum `expected_sha256` and only finite values."""
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != expected_sha256:
        raise InputError(
            f"{path}: the file is damaged or belongs to another bundle, because its SHA-256 checksum differs from the "
            f"one in {_CARD_FILE_NAME}. {_REMEDY}"
        )
    tensors = safetensors.torch.load(content)
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{path}: the tensor {name} has values that are NaN or infinite. Train the model again.")
    return tensors


def _write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> str:
    """Write a safetensors file, and return its SHA-256 checksum."""
    content = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    path.write_bytes(content)
    return hashlib.sha256(content).hexdigest()
