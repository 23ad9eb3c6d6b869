"""The options for loading a model, shared by eval, export, classify and audit. Imports no TensorFlow."""

import dataclasses
import functools

from densenet_slim.tasks import TaskSettings
from densenet_slim.utils.image_size import ImageSize
from densenet_slim.utils.settings import Path, define

_define = functools.partial(define, group="The model")
CHECKPOINT_HELP = "A training directory, a checkpoint, a file of weights, hf:OWNER/NAME, or an export."


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(TaskSettings):
    """None selects the model card's value."""

    class_names_file: Path | None = _define(None, "One name a line, for weights that have none.")
    model_name: str | None = _define(None, "The network. Weights name their own; this must agree.")
    preprocessing_name: str | None = _define(None, "For weights that have no model card.")
    use_grayscale: bool = _define(False, "Convert images to grayscale first.")
    moving_average_decay: float | None = _define(
        None, "Averaged (EMA) weights are used where the run kept them. 0 uses the raw weights; others require EMA."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(ModelSettings):
    image_size: ImageSize | None = _define(None, "The input's side or HEIGHTxWIDTH, if not the model's own.")
