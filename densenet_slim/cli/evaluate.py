"""Evaluates a model on images that it has not trained on, and writes metrics, per-image scores and an HTML report.

  eval_image_classifier.py --checkpoint_path=runs/cifar10 --dataset_dir=data/cifar10
  eval_image_classifier.py --checkpoint_path=hf:timm/densenet121.tv_in1k --dataset_dir=data/imagenet
  eval_image_classifier.py --checkpoint_path=runs/cifar10 --dataset_dir=data/cifar10 --follow

docs/evaluation.md describes the outputs.
"""

import dataclasses
from typing import TYPE_CHECKING

from densenet_slim.backends import BACKEND_NAMES
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.cli.convert import SourceFlags
from densenet_slim.cli.settings import ModelSettings, Path, define, define_unsupported
from densenet_slim.evaluation.options import ALL_SPLITS, EvalOptions
from densenet_slim.inference.options import PRECISIONS
from densenet_slim.transforms.image_size import ImageSize

if TYPE_CHECKING:
    from densenet_slim.evaluation.evaluator import EvalResult


@dataclasses.dataclass(kw_only=True)
class Flags(ModelSettings, SourceFlags):
    checkpoint_path: Path = define("/tmp/tfmodel/", "A train_dir, a checkpoint, weights, hf:OWNER/NAME, or an export.")
    dataset_dir: Path | None = define(None, "Converted data, slim's records, class directories or a CSV.")
    dataset_name: str | None = define(None, "Needed only for slim's own records, and for tfds:NAME.")
    dataset_split_name: str | None = define(
        None, f"A split, or '{ALL_SPLITS}'. Default: unsplit data whole, else test or validation."
    )
    eval_dir: Path | None = define(
        None, "Unless given: eval_<split> in the train_dir, plus the name of any other data set."
    )
    batch_size: int = define(EvalOptions.batch_size, "Images per batch.")
    max_num_batches: int | None = define(None, "Stop after this many batches. No image is ever counted twice.")
    eval_image_size: ImageSize | None = define(None, "The input's side, or HEIGHTxWIDTH, if not the trained one.")
    labels_offset: int = define(0, "Subtracted from the labels. ImageNet's background class needs none.")
    num_preprocessing_threads: int | None = define(None, "Images decoded at once; one per core unless given.")
    backend: str = define("auto", "The kernels to compute with; auto suits the hardware.", choices=BACKEND_NAMES)
    precision: str = define(EvalOptions.precision, "auto is the fastest that the hardware has.", choices=PRECISIONS)
    report: bool = define(EvalOptions.report, "Write report.html.")
    positive_class: str | None = define(
        None, "The class that a two-class model detects. Unless given: the run's, or else the second class."
    )
    subgroup_columns: list[str] | None = define(None, "Columns of the table to break the scores down by, as site,sex.")
    subgroup_table: Path | None = define(None, "The CSV with those columns, unless it is --dataset_dir.")
    follow: bool = define(False, "Keep watching the training directory, and evaluate each new checkpoint.")
    follow_timeout_secs: float | None = define(None, "With --follow: stop after this long without a new checkpoint.")

    data_format: str = define("NHWC", "Accepted for old scripts; it has no effect.", choices=("NHWC", "NCHW"))
    master: str = define_unsupported("", "eval runs in this process; start it on the machine that you want to use")
    quantize: bool = define_unsupported(False, "export with --format=tflite --int8, and pass that as --checkpoint_path")


def run(flags: Flags) -> "EvalResult":
    """Evaluates a model on a split, writes the metrics and the report to `eval_dir`, and returns the metrics."""
    load = flags.build_options(LoadOptions, image_size=flags.eval_image_size)
    options = flags.build_options(EvalOptions, load=load, source=flags.build_source_options())
    _check_inputs(options)
    from densenet_slim.evaluation import evaluator

    return evaluator.evaluate_model(options)


def _check_inputs(options: EvalOptions) -> None:
    """Raises the evaluator's errors for a mistyped path or name, without importing TensorFlow."""
    from densenet_slim.cli import early_checks
    from densenet_slim.data import store_factory

    if not options.follow:  # which waits for a checkpoint
        early_checks.check_weights(options.checkpoint_path, options.load)
    split_names = [name for name in [options.dataset_split_name] if name and name != ALL_SPLITS]
    store_factory.check_location(options.dataset_name, options.dataset_dir, options.source, split_names)


main = run
