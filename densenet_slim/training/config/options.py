"""The trainer's options and result. Imports no TensorFlow."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from densenet_slim.checkpoints.importers import resolver
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.inference.options import HARDWARE, ComputeSettings, define_precision
from densenet_slim.tasks import SELECTION_METRICS
from densenet_slim.tasks.base import Target
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize
from densenet_slim.utils.settings import COMMON, LEGACY, Path, define, define_ignored, define_unsupported

GEOMETRIES = ("stretch", "resize_crop", "pad")
RECIPE_NAMES = ("fast", "paper", "finetune", "slim")
OPTIMIZERS = ("adadelta", "adagrad", "adam", "ftrl", "momentum", "rmsprop", "sgd", "nesterov", "muon")
DECAY_TYPES = ("exponential", "fixed", "polynomial", "linear", "steps")
OPTIMIZATION, _AUGMENTATION = "Optimization", "Augmentation and regularization"
_USE_TF_CONFIG = "describe the workers in TF_CONFIG, as scripts/train_multi_host.sh does; updates are synchronous"

# Metadata beyond that of `define`:
#   slim: A command with this flag can still get the recipe `slim`. So can one with a flag whose effect is "none".
#   base: The flag overrides a field of the recipe, and this is its value in the recipe `slim`.
#   resume: "any" if a resumed run may change it, and "equal" if not even a run of the recipe `slim` may.
_resolved = functools.partial(define, effect="resolved", slim=True)
_operational = functools.partial(define, effect="none", group="Logging and checkpoints")
_validation = functools.partial(define, None, group="Validation")


def _override(base: Any, help: str, *bounds: float | None, group: str = _AUGMENTATION, **extra: Any) -> Any:
    return define(None, f"{help} Default: the recipe's.", *bounds, group=group, base=base, **extra)


def _slim_float(base: float, group: str = LEGACY) -> Any:
    """Returns the field of an optimizer or schedule flag, whose value must have the sign of slim's default."""
    bounds = (None, 0) if base < 0 else (0,)
    return _override(base, f"As in slim, where it is {base}.", *bounds, group=group, slim=True, is_schedule=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(ComputeSettings, DatasetOptions):
    """None selects a default from the recipe, the data or --checkpoint_path."""

    train_dir: Path = _operational("/tmp/tfmodel/", "The directory for checkpoints and logs.", group=COMMON)
    checkpoint_path: Path | None = _resolved(None, "Initial weights: a run, a file or hf:OWNER/NAME.", group=COMMON)
    model_name: str | None = _resolved(None, "Such as densenet121. By default it suits the images.", group=COMMON)
    train_image_size: ImageSize | None = _resolved(None, "The network's input: a side, or HEIGHTxWIDTH.", group=COMMON)
    num_epochs: float | None = _override(None, "The length of the run.", 1e-6, group=COMMON, resume="any")
    batch_size: int | None = _override(32, "Images per clone and pass.", 1, group=COMMON, slim=True, resume="any")
    class_balance: bool | None = _override(False, "Give every class an equal weight.", group=COMMON)
    seed: int = define(0, "Decides the initial weights, order and augmentation.", 0, 2**31 - 1, group=COMMON, slim=True)

    dataset_split_name: str = _resolved("train", "The split to train on; join several with +.", group="Validation")
    validation_fraction: float | None = _validation("Of the training split; 0 for none.", 0, 0.9, effect="resolved")
    validate_every_epochs: float = define(1.0, "How often to validate.", 1e-6, group="Validation", resume="any")
    selection_metric: str | None = _validation(
        "What best/ and early stopping follow. By default it suits the labels.",
        choices=SELECTION_METRICS,
        resume="equal",
    )
    early_stopping_patience: int | None = _validation(
        "Stop after this many validations without a gain.", 1, resume="any"
    )
    positive_class: str | None = _validation("Of two classes, the name of the one to detect.", resume="equal")
    target_sensitivity: float | None = _validation("Fit thresholds with this sensitivity.", 0.01, 1, resume="equal")
    target_specificity: float | None = _validation("Fit thresholds with this specificity.", 0.01, 1, resume="equal")
    num_folds: int | None = _validation("Cross-validate, into <train_dir>/fold<i>.", 2, 100, resume="equal")
    fold_index: int | None = _validation("With --num_folds: train only this fold, into --train_dir.", 0, resume="equal")
    assume_unseen_data: bool = define(
        False, "Validate although what the initial weights trained on is unknown.", group="Validation", effect="none"
    )

    geometry: str | None = define(
        None, "How an image fits the input.", choices=GEOMETRIES, group="The model", effect="resolved"
    )
    use_grayscale: bool = _resolved(False, "Convert images to grayscale first.", group="The model")
    preprocessing_name: str | None = _resolved(
        None, "cifarnet, inception, vgg, pudae, densenet_paper_cifar|svhn|imagenet", group="The model"
    )
    trainable_scopes: str | None = define(
        None, "Patterns of variables to train, with commas.", group="The model", slim=True
    )
    checkpoint_exclude_scopes: str | None = _resolved(None, "Prefixes of variables not to restore.", group="The model")
    ignore_missing_vars: bool = _resolved(False, "Initialize the variables that the weights lack.", group="The model")

    recipe: str | None = define(
        None,
        "Default: fast; finetune from weights; slim for slim's commands.",
        choices=RECIPE_NAMES,
        group=OPTIMIZATION,
        effect="resolved",
    )
    max_number_of_steps: int | None = _resolved(
        None, "The step to stop at; the length, without --num_epochs.", 1, group=OPTIMIZATION
    )
    optimizer: str | None = _override(
        "rmsprop", "The optimizer.", choices=OPTIMIZERS, group=OPTIMIZATION, slim=True, is_schedule=True, resume="equal"
    )
    learning_rate_decay_type: str | None = _override(
        "exponential", "The schedule.", choices=DECAY_TYPES, group=OPTIMIZATION, slim=True, is_schedule=True
    )
    learning_rate: float | None = _slim_float(0.01, OPTIMIZATION)
    weight_decay: float | None = _slim_float(0.00004, OPTIMIZATION)
    warmup_epochs: float | None = _slim_float(0.0, OPTIMIZATION)
    momentum: float | None = _slim_float(0.9, OPTIMIZATION)
    opt_epsilon: float | None = _slim_float(1.0)
    rmsprop_decay: float | None = _slim_float(0.9)
    rmsprop_momentum: float | None = _slim_float(0.9)
    adam_beta1: float | None = _slim_float(0.9)
    adam_beta2: float | None = _slim_float(0.999)
    adadelta_rho: float | None = _slim_float(0.95)
    adagrad_initial_accumulator_value: float | None = _slim_float(0.1)
    ftrl_initial_accumulator_value: float | None = _slim_float(0.1)
    ftrl_learning_rate_power: float | None = _slim_float(-0.5)
    ftrl_l1: float | None = _slim_float(0.0)
    ftrl_l2: float | None = _slim_float(0.0)
    num_epochs_per_decay: float | None = _slim_float(2.0)
    learning_rate_decay_factor: float | None = _slim_float(0.94)
    end_learning_rate: float | None = _slim_float(0.0001)

    augment: bool | None = _override(True, "--noaugment trains on the images as they are.")
    flip: bool | None = _override(True, "--noflip never mirrors an image.")
    vertical_flip: bool | None = _override(False, "Also turn images upside down.")
    rotation_degrees: float | None = _override(0.0, "Rotate by up to this angle; 180 for any.", 0, 180)
    color_jitter: float | None = _override(None, "Vary brightness, contrast and saturation by this fraction.", 0, 1)
    min_crop_area: float | None = _override(None, "The smallest random crop, as a fraction; 1 for none.", 0.01, 1)
    mixup: bool | None = _override(False, "Blend pairs of images.")
    cutmix: bool | None = _override(False, "Paste a square of one image into another.")
    rand_augment: float | None = _override(0.0, "RandAugment's magnitude; 9 is usual.", 0, 10)
    progressive_resizing: bool | None = _override(False, "Train on smaller images at first.")
    label_smoothing: float | None = _override(0.0, "The part of each target spread over all classes.", 0, 1, slim=True)
    moving_average_decay: float | None = _override(0.0, "Keep an average (EMA) of the weights.", 0, 1, slim=True)
    dropout_keep_prob: float | None = _override(1.0, "1 turns dropout off.", 0.01, 1)

    precision: str = define_precision("auto")
    xla: bool | None = _operational(None, "Compile the whole step. Default: on a GPU, for a long run.", group=HARDWARE)
    memory_efficient: bool = _operational(False, "Recompute activations instead of storing them.", group=HARDWARE)
    accumulation_steps: int = _resolved(1, "Forward passes whose gradients make one update.", 1, 1024, group=HARDWARE)
    num_clones: int = _resolved(1, "The number of GPUs to use on this machine.", 1, 64, group=HARDWARE)
    clone_on_cpu: bool = _operational(False, "Put the clones on the CPU.", group=HARDWARE)
    sync_batch_norm: bool = define(False, "Normalize over the global batch.", group=HARDWARE, slim=True, resume="any")

    log_every_n_steps: int = _operational(10, "How often to log the loss and the speed.", 1)
    save_interval_secs: float = _operational(600.0, "How often to save; 0 for the end only.", 0)
    save_summaries_secs: int = _operational(120, "How often to flush TensorBoard events.", 0)
    max_checkpoints: int = _operational(5, "How many checkpoints to keep.", 2)

    num_readers: int = define_ignored(4)
    num_preprocessing_threads: int = define_ignored(4)
    data_format: str = define_ignored("NHWC", ("NHWC", "NCHW"))
    master: str = define_unsupported("", _USE_TF_CONFIG)
    worker_replicas: int = define_unsupported(1, _USE_TF_CONFIG)
    num_ps_tasks: int = define_unsupported(0, _USE_TF_CONFIG)
    task: int = define_unsupported(0, _USE_TF_CONFIG)
    sync_replicas: bool = define_unsupported(False, _USE_TF_CONFIG)
    replicas_to_aggregate: int = define_unsupported(1, "use --accumulation_steps, or more workers in TF_CONFIG")
    quantize_delay: int = define_unsupported(-1, "quantize after training, with export_inference_graph.py --int8")

    on_metrics: Callable[[dict[str, Any]], object] | None = dataclasses.field(
        default=None, metadata={"api_help": "Called with each row of metrics.jsonl. Returning True stops the run."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_sensitivity and self.target_specificity:
            raise UserError(
                "pass --target_sensitivity or --target_specificity, not both: one threshold decides the two"
            )
        if self.fold_index is not None and self.fold_index >= (self.num_folds or 0):
            raise UserError(f"--fold_index={self.fold_index} must be below --num_folds, which is {self.num_folds}")

    @classmethod
    def list_recipe_fields(cls) -> list[dataclasses.Field[Any]]:
        return [field for field in cls.list_fields() if "base" in field.metadata]

    @property
    def overrides(self) -> dict[str, Any]:
        """The given flags that replace fields of the recipe."""
        return {field.name: x for field in self.list_recipe_fields() if (x := getattr(self, field.name)) is not None}

    @property
    def is_slim_command(self) -> bool:
        """Whether an optimizer or schedule flag is given, and no flag or value that only other recipes have."""
        neutral = [*self.get_changed_values(slim=True), *self.get_changed_values(effect="none"), *self.encode()]
        has_slim_values = {self.optimizer, self.learning_rate_decay_type}.isdisjoint(
            ("nesterov", "muon", "linear", "steps")
        )
        return (
            bool(self.get_changed_values(is_schedule=True))
            and has_slim_values
            and self.get_changed_values().keys() <= {*neutral}
        )

    @property
    def threshold_target(self) -> Target | None:
        is_given = self.target_sensitivity or self.target_specificity
        return Target(self.target_sensitivity, self.target_specificity) if is_given else None

    def describe_initial_weights(self, path: str | None = None) -> str | None:
        """Returns `path` or --checkpoint_path without its directory, so that it can move, and the excluded scopes."""
        if not (path := path or self.checkpoint_path):
            return None
        name = path if resolver.is_hub_name(path) else os.path.basename(os.path.abspath(path))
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
        best_metrics: Its `validation_*` entries of metrics.jsonl. Empty without validation.
        stopped_early: Whether `early_stopping_patience` or `on_metrics` ended the run.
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
