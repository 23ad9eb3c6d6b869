"""The model card: the network, preprocessing and classes that are stored beside a checkpoint's weights."""

import dataclasses
import json
from typing import Any

import numpy as np

from densenet_slim.nets.specs import DenseNetSpec, NetworkSpec, SlimSpec
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

FORMAT_VERSION = 2
# Keys of `ModelCard.run`.
TRAINING_SET_KEY = "training_set"
POSITIVE_CLASS_KEY = "positive_class"  # a class id
TARGET_KEY = "threshold_target"  # {"sensitivity": value} or {"specificity": value}
CROSS_FIT_KEY = "cross_fitted_thresholds"
FOLD_KEY = "fold"  # {"index": value, "count": value}
Weights = dict[str, np.ndarray]  # float32, by variable name

# Stored JSON key -> field name. The keys belong to format version 1, and stay when a field is renamed.
_SPEC_KEYS = {"name": "name", "blocks": "blocks", "growth": "growth", "stem_channels": "stem_channels", "stem": "stem"}
_SPEC_KEYS |= {"bottleneck": "bottleneck", "compression": "compression", "extra_pool": "extra_pool"}
_SPEC_KEYS |= {"same_padding": "same_padding", "epsilon": "epsilon"}
_SLIM_SPEC_KEYS = {"name": "name", "default_image_size": "default_image_size"}
_TRANSFORM_KEYS = {"size": "size", "channels": "channels", "geometry": "geometry", "crop_fraction": "crop_fraction"}
_TRANSFORM_KEYS |= {"short_side": "short_side", "interpolation": "interpolation"}
_TRANSFORM_KEYS |= {"mean": "mean", "std": "std", "per_image": "per_image"}
_CARD_KEYS = {"class_names": "class_names", "multi_label": "multi_label", "thresholds": "thresholds", "run": "run"}
_VERSION_2_CARD_KEYS = _CARD_KEYS | {"intensity_range": "intensity_range"}
_CALIBRATED_CARD_KEYS = _VERSION_2_CARD_KEYS | {"temperature": "temperature"}


class CorruptCheckpointError(UserError):
    """An unreadable checkpoint or model card. Readers may fall back to an older checkpoint."""


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """Everything but the weights that is required to run a model."""

    spec: NetworkSpec
    transform: Transform
    class_names: tuple[str, ...]
    multi_label: bool = False
    thresholds: tuple[float, ...] | None = None  # each class's, on calibrated probabilities; two classes: (1 - t, t)
    run: dict[str, Any] | None = None  # the trainer's settings and progress
    intensity_range: tuple[float, float] | None = None  # the values of deep images that map to 0 and 255
    temperature: float = 1.0  # the divisor of the logits that calibrates the probabilities

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def has_version_1_split(self) -> bool:
        """Whether the run was started by release 0.2.0, and so keeps that release's split, order and pixels."""
        return self.run is not None and self.run["settings"].get("split_version", 1) == 1

    def to_json(self) -> str:
        """Returns the card as JSON, in the oldest format version whose readers honor all of it."""
        version_2_features = (
            self.intensity_range,
            TRAINING_SET_KEY in (self.run or {}),
            self.temperature != 1,
            self.thresholds and not self.multi_label,
            self.transform.geometry == "pad" or isinstance(self.transform.size, tuple),
        )
        version, card_keys = (2, _VERSION_2_CARD_KEYS) if any(version_2_features) else (1, _CARD_KEYS)
        card_keys = _CALIBRATED_CARD_KEYS if self.temperature != 1 else card_keys
        spec = encode_fields(self.spec, _SPEC_KEYS if isinstance(self.spec, DenseNetSpec) else _SLIM_SPEC_KEYS)
        nested = {"spec": spec, "transform": encode_fields(self.transform, _TRANSFORM_KEYS)}
        fields = {"format_version": version} | nested | encode_fields(self, card_keys)
        return json.dumps(fields, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> "ModelCard":
        """Parses the output of `to_json`. `source` names the checkpoint in error messages.

        Raises:
            CorruptCheckpointError: If `text` is not a valid card.
            UserError: If its format version is newer than FORMAT_VERSION.
        """
        try:
            fields = json.loads(text)
            version = fields.pop("format_version")
            if version <= FORMAT_VERSION:
                is_densenet = "blocks" in fields["spec"]
                spec_class, keys = (DenseNetSpec, _SPEC_KEYS) if is_densenet else (SlimSpec, _SLIM_SPEC_KEYS)
                spec = spec_class(**decode_fields(fields.pop("spec"), keys))
                transform = Transform(**decode_fields(fields.pop("transform"), _TRANSFORM_KEYS))
                return cls(spec, transform, **decode_fields(fields, _CALIBRATED_CARD_KEYS))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CorruptCheckpointError(f"the model card of {source} is corrupt") from None
        raise UserError(f"{source} has format version {version}, but this release reads up to {FORMAT_VERSION}")


@dataclasses.dataclass(frozen=True)
class LoadedCheckpoint:
    """Weights with their model card. Imported weights without a classifier have no class names."""

    card: ModelCard
    weights: Weights
    source: str  # the checkpoint's prefix, or the file
    step: int = 0
    averaged: bool = False  # whether these are the moving averages (EMA) of the weights
    is_tf_checkpoint: bool = False  # as opposed to timm's or Keras's weights
    classifier_error: str | None = None  # why the file's classifier was not imported
    revision: str | None = None  # the commit of a Hub repository

    @property
    def pinned_path(self) -> str:
        """The --checkpoint_path that selects these weights even if their directory or repository gains newer ones."""
        return f"{self.source.partition('@')[0]}@{self.revision}" if self.revision else self.source

    def compute_digest(self) -> str:
        """Returns a digest of the weights' names and values, which does not depend on the file format."""
        parts = ((name, self.weights[name].tobytes()) for name in sorted(self.weights))
        return files.compute_digest(part for pair in parts for part in pair)


def encode_fields(instance: object, keys: dict[str, str]) -> dict[str, Any]:
    """Returns the fields of `instance` by stored key. `keys` maps each stored key to its field name."""
    return {key: getattr(instance, field) for key, field in keys.items()}


def decode_fields(stored: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """Inverts `encode_fields`, with tuples for JSON's lists. Raises KeyError for a key that `keys` lacks."""
    return {keys[key]: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
