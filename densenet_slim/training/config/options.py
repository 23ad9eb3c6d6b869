"""The trainer's options and result. Imports no TensorFlow."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from densenet_slim.data.options import SourceOptions
from densenet_slim.transforms.image_size import ImageSize
from densenet_slim.utils.errors import UserError

GEOMETRIES = ("stretch", "resize_crop", "pad")
_SLIM_FIELDS = {"train_dir", "dataset_dir", "dataset_name", "dataset_split_name", "labels_offset", "model_name"}
_SLIM_FIELDS |= {"preprocessing_name", "train_image_size", "use_grayscale", "checkpoint_path", "trainable_scopes"}
_SLIM_FIELDS |= {"checkpoint_exclude_scopes", "ignore_missing_vars", "max_number_of_steps", "num_clones", "overrides"}
_SLIM_FIELDS |= {"clone_on_cpu", "log_every_n_steps", "save_interval_secs", "save_summaries_secs"}


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    """The trainer's flags. None selects a default from the recipe, the data or --checkpoint_path."""

    train_dir: str = "/tmp/tfmodel/"
    dataset_dir: str | None = None
    dataset_name: str | None = None
    dataset_split_name: str = "train"
    labels_offset: int = 0
    validation_fraction: float | None = None
    num_folds: int | None = None
    fold_index: int | None = None
    source: SourceOptions = SourceOptions()  # for class directories or a CSV

    model_name: str | None = None
    preprocessing_name: str | None = None
    train_image_size: ImageSize | None = None
    geometry: str | None = None
    use_grayscale: bool = False
    checkpoint_path: str | None = None
    checkpoint_exclude_scopes: str | None = None
    trainable_scopes: str | None = None
    ignore_missing_vars: bool = False

    recipe: str | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of fields of the Recipe
    max_number_of_steps: int | None = None
    seed: int = 0
    validate_every_epochs: float = 1
    early_stopping_patience: int | None = None
    target_sensitivity: float | None = None
    target_specificity: float | None = None
    positive_class: str | None = None

    precision: str = "auto"
    backend: str = "auto"
    xla: bool | None = None
    memory_efficient: bool = False
    accumulation_steps: int = 1
    num_clones: int = 1
    clone_on_cpu: bool = False
    sync_batch_norm: bool = False

    log_every_n_steps: int = 10
    save_interval_secs: float = 600
    save_summaries_secs: int = 120
    max_checkpoints: int = 5

    @property
    def has_only_slim_flags(self) -> bool:
        """Whether every field that is not a flag of slim's trainer has its default. `overrides` is not examined."""
        defaults = vars(TrainOptions())
        return all(value == defaults[name] for name, value in vars(self).items() if name not in _SLIM_FIELDS)

    @property
    def threshold_target(self) -> dict[str, float]:
        """The target sensitivity or specificity by that name. Empty without one."""
        targets = {"sensitivity": self.target_sensitivity, "specificity": self.target_specificity}
        return {name: value for name, value in targets.items() if value is not None}

    def check_fold_index(self) -> None:
        """Raises UserError unless the options select one fold of `num_folds`, or have no folds."""
        if self.fold_index not in (range(self.num_folds) if self.num_folds else [None]):
            raise UserError(f"--fold_index={self.fold_index} must be below --num_folds, which is {self.num_folds}")

    def describe_initial_weights(self, path: str | None = None) -> str | None:
        """Returns `path` or --checkpoint_path without its directory, so that it can move, and the excluded scopes."""
        if not (path := path or self.checkpoint_path):
            return None
        name = path if path.startswith("hf:") else os.path.basename(os.path.abspath(path))
        return f"{name} without {self.checkpoint_exclude_scopes}" if self.checkpoint_exclude_scopes else name


@dataclasses.dataclass(frozen=True)
class CrossValidationResult:
    """The outcome of the folds of `num_folds`.

    Attributes:
        folds: Each fold's run.
        fold_metrics: Each fold's metrics on the images that it held out, under eval's names. None is undefined.
        mean_metrics: The mean over the folds of each metric that at least two of them define.
        standard_deviations: The sample standard deviation over the folds of each of those metrics.
        predictions_path: The CSV with each image's out-of-fold prediction.
    """

    folds: tuple["TrainingResult", ...]
    fold_metrics: tuple[dict[str, float | None], ...]
    mean_metrics: dict[str, float]
    standard_deviations: dict[str, float]
    predictions_path: str


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """The outcome of `train_model`.

    With `num_folds`, `checkpoint_path` is the directory, which opens as an ensemble, `step` is the folds' sum, and the
    best checkpoints are in `cross_validation.folds`.

    Attributes:
        train_dir: The absolute training directory.
        checkpoint_path: The prefix of the last checkpoint. None on a worker that cannot read the chief's directory.
        step: The number of steps completed, including those before a resume.
        best_checkpoint_path: The prefix of the checkpoint with the best validation score, or None without validation.
        best_step: That checkpoint's step, or None.
        best_metrics: Its `validation_loss`, and `validation_accuracy` or `validation_auroc`. Empty without validation.
        stopped_early: Whether `early_stopping_patience` ended the run.
        signal_number: The signal that interrupted the run, or 0.
        cross_validation: The folds' results, on the chief once every fold has finished. Otherwise None.
    """

    train_dir: str
    checkpoint_path: str | None
    step: int
    best_checkpoint_path: str | None
    best_step: int | None
    best_metrics: dict[str, float]
    stopped_early: bool
    signal_number: int
    cross_validation: CrossValidationResult | None = None

    @property
    def interrupted(self) -> bool:
        """Whether SIGINT or SIGTERM stopped the run. The same options resume it."""
        return self.signal_number != 0
