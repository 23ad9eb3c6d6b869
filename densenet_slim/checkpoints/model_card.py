"""The model card: the network, preprocessing and classes that are stored beside a checkpoint's weights."""

import dataclasses
import json
from typing import Any, TypeVar

import numpy as np

from densenet_slim import tasks
from densenet_slim.checkpoints.migration import cards
from densenet_slim.data.settings import DataSettings, format_intensity_range
from densenet_slim.nets.specs import DenseNetSpec, NetworkSpec, SlimSpec
from densenet_slim.tasks.base import Task
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

FORMAT_VERSION = 3
FOLD_KEY = "fold"  # in `ModelCard.run`: {"index": value, "count": value}
Weights = dict[str, np.ndarray]  # float32, by variable name

# Stored JSON key -> field name. The keys stay when a field is renamed.
_SPEC_KEYS = {"name": "name", "blocks": "blocks", "growth": "growth", "stem_channels": "stem_channels", "stem": "stem"}
_SPEC_KEYS |= {"bottleneck": "bottleneck", "compression": "compression", "extra_pool": "extra_pool"}
_SPEC_KEYS |= {"same_padding": "same_padding", "epsilon": "epsilon"}
_SLIM_SPEC_KEYS = {"name": "name", "default_image_size": "default_image_size"}
_TRANSFORM_KEYS = {"size": "size", "channels": "channels", "geometry": "geometry", "crop_fraction": "crop_fraction"}
_TRANSFORM_KEYS |= {"short_side": "short_side", "interpolation": "interpolation"}
_TRANSFORM_KEYS |= {"mean": "mean", "std": "std", "per_image": "per_image"}
_CARD_KEYS = {"run": "run", "intensity_range": "intensity_range", "data_settings": "data_settings"}
_CARD_KEYS |= {"training_set": "training_set_digest", "has_class_names": "has_class_names"}
Options = TypeVar("Options", bound=DataSettings)


class CorruptCheckpointError(UserError):
    """An unreadable checkpoint or model card. Readers may fall back to an older checkpoint."""


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """Everything but the weights that is required to run a model.

    Attributes:
        run: The trainer's settings and progress. None for imported weights and for exports.
        intensity_range: The values of high-bit-depth images that map to 0 and 255.
        data_settings: How the training data was read. The key `group_column` is present if that data had groups.
        training_set_digest: That of the file that lists what the model trained on. It is '' for imported weights, and
            None if the model was stored without it.
        has_class_names: False if the class names are only the outputs' indices.
    """

    spec: NetworkSpec
    transform: Transform
    task: Task
    run: dict[str, Any] | None = None
    intensity_range: tuple[float, float] | None = None
    data_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    training_set_digest: str | None = ""
    has_class_names: bool = True

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.task.class_names

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def complete_settings(self, options: Options) -> Options:
        """Adds the settings of the training data that `options` does not give, so that data is read as it was.

        Raises:
            UserError: If `options` has another --intensity_window.
        """
        window = format_intensity_range(self.intensity_range)
        if self.intensity_range and options.intensity_range not in (None, self.intensity_range):
            raise UserError(f"the model has --intensity_window={window}; omit the flag")
        implied: dict[str, Any] = {"label_mode": self.task.name, "intensity_window": window.split(",")}
        if self.task.label_shape and self.has_class_names and "label_pattern" not in self.data_settings:
            implied["label_columns"] = list(self.class_names)
        return options.inherit(implied | self.data_settings)

    def to_json(self, **entries: object) -> str:
        """Returns the card as JSON, with further `entries` that `from_json` ignores."""
        spec = encode_fields(self.spec, _SPEC_KEYS if isinstance(self.spec, DenseNetSpec) else _SLIM_SPEC_KEYS)
        nested = {"spec": spec, "transform": encode_fields(self.transform, _TRANSFORM_KEYS)}
        fields = {"format_version": FORMAT_VERSION} | nested | self.task.encode() | encode_fields(self, _CARD_KEYS)
        return json.dumps(fields | entries, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> "ModelCard":
        """Parses a card of any released format. `source` is the checkpoint's prefix or the export's path.

        Raises:
            CorruptCheckpointError: If `text` is not a valid card.
            UserError: If its format version is newer than FORMAT_VERSION.
        """
        try:
            fields = json.loads(text)
            if (version := fields["format_version"]) <= FORMAT_VERSION:
                fields = fields if version == FORMAT_VERSION else cards.upgrade_card(fields, source)
                is_densenet = "blocks" in fields["spec"]
                spec_class, keys = (DenseNetSpec, _SPEC_KEYS) if is_densenet else (SlimSpec, _SLIM_SPEC_KEYS)
                spec = spec_class(**decode_fields(fields["spec"], keys))
                transform = Transform(**decode_fields(fields["transform"], _TRANSFORM_KEYS))
                others = decode_fields({key: fields[key] for key in _CARD_KEYS}, _CARD_KEYS)
                return cls(spec, transform, tasks.decode_task(fields), **others)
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
    is_tf_checkpoint: bool = False  # as opposed to PyTorch's or Keras's weights
    classifier_error: str | None = None  # why the file's classifier was not imported
    revision: str | None = None  # the commit of a Hub repository
    declares_task: bool = True  # False if the file does not show whether a softmax follows the logits
    declares_preprocessing: bool = True  # False if `card.transform` is only the convention of the file's library
    notes: tuple[str, ...] = ()  # the choices that the importer made, which `loading` prints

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
