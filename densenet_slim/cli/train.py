"""Trains or fine-tunes a network. Running the same command again resumes.

  train_image_classifier.py --dataset_dir=data/cifar10 --train_dir=runs/cifar10
  train_image_classifier.py --dataset_dir=photos --train_dir=runs/photos --checkpoint_path=hf:timm/densenet121.tv_in1k

A flag without a default takes its value from the recipe; docs/training.md lists them.
"""

import dataclasses
import sys
from typing import Any

from densenet_slim.backends import BACKEND_NAMES
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.cli.convert import SourceFlags
from densenet_slim.cli.settings import Path, define, define_unsupported
from densenet_slim.inference.options import PRECISIONS
from densenet_slim.training.config.options import GEOMETRIES, TrainingResult, TrainOptions
from densenet_slim.training.config.recipes import DECAY_TYPES, NAMES, OPTIMIZERS, Recipe
from densenet_slim.transforms.image_size import ImageSize

_USE_TF_CONFIG = "describe the workers in TF_CONFIG, as scripts/train_multi_host.sh does; updates are synchronous"


def _define_slim_float(slim_default: float) -> Any:
    """Returns the field of an optimizer or schedule flag, whose value must have the sign of slim's default."""
    return define(None, f"As in slim, where it is {slim_default}.", *((None, 0) if slim_default < 0 else (0,)))


@dataclasses.dataclass(kw_only=True)
class Flags(SourceFlags):
    train_dir: Path = define(TrainOptions.train_dir, "The directory for checkpoints and logs.")
    dataset_dir: Path | None = define(None, "Records, a directory of class directories, or a CSV.")
    dataset_name: str | None = define(None, "Needed for records that slim wrote, and for tfds:NAME.")
    dataset_split_name: str = define(TrainOptions.dataset_split_name, "The split to train on; join several with +.")
    labels_offset: int = define(0, "Subtracted from the labels and the number of classes.", 0)
    validation_fraction: float | None = define(None, "Of the training split, held out; 0 for no validation.", 0, 0.9)
    num_folds: int | None = define(None, "Cross-validate: train this many folds, into <train_dir>/fold<i>.", 2, 100)
    fold_index: int | None = define(None, "With --num_folds: train only this fold, directly into --train_dir.", 0)

    model_name: str | None = define(None, "Such as densenet121 or densenet_bc_100_12; by default it suits the images.")
    preprocessing_name: str | None = define(None, "cifarnet, inception, vgg, pudae, densenet_paper_cifar|svhn|imagenet")
    train_image_size: ImageSize | None = define(None, "The network's input: a side, or HEIGHTxWIDTH.")
    geometry: str | None = define(None, "How an image is fitted to the input; pad keeps all of it.", choices=GEOMETRIES)
    use_grayscale: bool = define(False, "Convert images to grayscale first.")
    checkpoint_path: Path | None = define(None, "Initial weights: a checkpoint, a directory, a file or hf:OWNER/NAME.")
    checkpoint_exclude_scopes: str | None = define(None, "Comma-separated prefixes of variables not to restore.")
    trainable_scopes: str | None = define(None, "Comma-separated patterns of variables to train; the rest are frozen.")
    ignore_missing_vars: bool = define(False, "Initialize the variables that the weights lack.")

    recipe: str | None = define(None, "fast; finetune from weights; slim for slim's own commands.", choices=NAMES)
    num_epochs: float | None = define(None, "The length of the run, and of its schedule.", 1e-6)
    max_number_of_steps: int | None = define(None, "The step to stop at; also the length, without --num_epochs.", 1)
    batch_size: int | None = define(None, "Images for each clone in one forward pass.", 1)
    seed: int = define(TrainOptions.seed, "Decides the initial weights, the order and the augmentation.", 0, 2**31 - 1)
    validate_every_epochs: float = define(TrainOptions.validate_every_epochs, "How often to validate.", 1e-6)
    early_stopping_patience: int | None = define(None, "Stop after this many validations without a better score.", 1)
    target_sensitivity: float | None = define(None, "Fit thresholds with this sensitivity on validation.", 0.01, 1)
    target_specificity: float | None = define(None, "Fit thresholds with this specificity on validation.", 0.01, 1)
    positive_class: str | None = define(None, "Of two classes, the name of the one to detect.")

    optimizer: str | None = define(None, "The optimizer.", choices=OPTIMIZERS)
    learning_rate_decay_type: str | None = define(None, "The schedule.", choices=DECAY_TYPES)
    weight_decay: float | None = _define_slim_float(Recipe.weight_decay)
    opt_epsilon: float | None = _define_slim_float(Recipe.opt_epsilon)
    momentum: float | None = _define_slim_float(Recipe.momentum)
    rmsprop_decay: float | None = _define_slim_float(Recipe.rmsprop_decay)
    rmsprop_momentum: float | None = _define_slim_float(Recipe.rmsprop_momentum)
    adam_beta1: float | None = _define_slim_float(Recipe.adam_beta1)
    adam_beta2: float | None = _define_slim_float(Recipe.adam_beta2)
    adadelta_rho: float | None = _define_slim_float(Recipe.adadelta_rho)
    adagrad_initial_accumulator_value: float | None = _define_slim_float(Recipe.adagrad_initial_accumulator_value)
    ftrl_initial_accumulator_value: float | None = _define_slim_float(Recipe.ftrl_initial_accumulator_value)
    ftrl_learning_rate_power: float | None = _define_slim_float(Recipe.ftrl_learning_rate_power)
    ftrl_l1: float | None = _define_slim_float(Recipe.ftrl_l1)
    ftrl_l2: float | None = _define_slim_float(Recipe.ftrl_l2)
    learning_rate: float | None = _define_slim_float(Recipe.learning_rate)
    num_epochs_per_decay: float | None = _define_slim_float(Recipe.num_epochs_per_decay)
    learning_rate_decay_factor: float | None = _define_slim_float(Recipe.learning_rate_decay_factor)
    end_learning_rate: float | None = _define_slim_float(Recipe.end_learning_rate)
    warmup_epochs: float | None = _define_slim_float(Recipe.warmup_epochs)

    label_smoothing: float | None = define(None, "The fraction of each target that is spread over all classes.", 0, 1)
    moving_average_decay: float | None = define(None, "Keep an average (EMA) of the weights, for inference.", 0, 1)
    dropout_keep_prob: float | None = define(None, "1 turns dropout off.", 0.01, 1)
    class_balance: bool | None = define(None, "Give every class an equal weight in the loss.")
    augment: bool | None = define(None, "--noaugment trains on the images as they are.")
    flip: bool | None = define(None, "--noflip never mirrors an image.")
    mixup: bool | None = define(None, "Blend pairs of images.")
    cutmix: bool | None = define(None, "Paste a square of one image into another.")
    rand_augment: float | None = define(None, "RandAugment's magnitude; 9 is usual.", 0, 10)
    progressive_resizing: bool | None = define(None, "Train on smaller images at first.")

    precision: str = define(TrainOptions.precision, "Of the computation.", choices=PRECISIONS)
    backend: str = define("auto", "The kernels to compute with; auto suits the hardware.", choices=BACKEND_NAMES)
    xla: bool | None = define(None, "Compile the whole step. Default: on a GPU, if the run is long enough to gain.")
    memory_efficient: bool = define(False, "Recompute activations for the backward pass instead of storing them.")
    accumulation_steps: int = define(1, "Forward passes whose gradients make one update.", 1, 1024)
    num_clones: int = define(1, "The number of GPUs to use on this machine.", 1, 64)
    clone_on_cpu: bool = define(False, "Put the clones on the CPU.")
    sync_batch_norm: bool = define(False, "Normalize over the global batch instead of each clone's.")

    log_every_n_steps: int = define(TrainOptions.log_every_n_steps, "How often to log the loss and the speed.", 1)
    save_interval_secs: float = define(TrainOptions.save_interval_secs, "How often to save; 0 for the end only.", 0)
    save_summaries_secs: int = define(TrainOptions.save_summaries_secs, "How often to flush TensorBoard events.", 0)
    max_checkpoints: int = define(TrainOptions.max_checkpoints, "How many checkpoints to keep.", 2)

    num_readers: int = define(4, "Accepted for slim's scripts; the input pipeline tunes itself.")
    num_preprocessing_threads: int = define(4, "Accepted for slim's scripts; the input pipeline tunes itself.")
    data_format: str = define("NHWC", "Accepted for old scripts; it has no effect.", choices=("NHWC", "NCHW"))
    master: str = define_unsupported("", _USE_TF_CONFIG)
    worker_replicas: int = define_unsupported(1, _USE_TF_CONFIG)
    num_ps_tasks: int = define_unsupported(0, _USE_TF_CONFIG)
    task: int = define_unsupported(0, _USE_TF_CONFIG)
    sync_replicas: bool = define_unsupported(False, _USE_TF_CONFIG)
    replicas_to_aggregate: int = define_unsupported(1, "use --accumulation_steps, or more workers in TF_CONFIG")
    quantize_delay: int = define_unsupported(-1, "quantize after training, with export_inference_graph.py --int8")


def run(flags: Flags) -> TrainingResult:
    """Starts the run in `train_dir`, or resumes it, and returns its checkpoints and scores."""
    from densenet_slim.training import cross_validation, trainer

    has_all_folds = flags.num_folds and flags.fold_index is None
    return (cross_validation.train_folds if has_all_folds else trainer.train_model)(_build_options(flags))


def main(flags: Flags) -> None:
    """Configures TensorFlow's devices and threads, and trains. After a signal, exits with 128 + its number."""
    options = _build_options(flags)
    _check_inputs(options)
    from densenet_slim.training import distribution

    distribution.configure_process(options)
    if signal_number := run(flags).signal_number:
        sys.exit(128 + signal_number)


def _check_inputs(options: TrainOptions) -> None:
    """Raises the trainer's errors for a mistyped path or name, without importing TensorFlow."""
    from densenet_slim.checkpoints import storage
    from densenet_slim.cli import early_checks
    from densenet_slim.data import store_factory
    from densenet_slim.inference import ensemble
    from densenet_slim.utils import files

    if options.fold_index is not None:
        options.check_fold_index()
    train_dir = files.make_absolute(options.train_dir)
    is_resumed = storage.list_checkpoints(train_dir) or ensemble.list_fold_directories(train_dir)
    if options.checkpoint_path and not is_resumed:  # a resumed run's card gives its network and its data's settings
        early_checks.check_weights(options.checkpoint_path, LoadOptions(options.model_name))
    elif not is_resumed:
        early_checks.check_names(LoadOptions(options.model_name, options.preprocessing_name))
    dataset = options.dataset_name, options.dataset_dir, options.source
    store_factory.check_location(*dataset, options.dataset_split_name.split("+"))
    if not is_resumed:
        store_factory.check_source_flags(*dataset)


def _build_options(flags: Flags) -> TrainOptions:
    overrides = {name: value for name, value in vars(flags).items() if hasattr(Recipe, name) and value is not None}
    return flags.build_options(TrainOptions, overrides=overrides, source=flags.build_source_options())
