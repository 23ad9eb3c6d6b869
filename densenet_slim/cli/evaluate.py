"""Evaluates a model on images that it has not trained on, and writes metrics, per-image scores and an HTML report.

  densenet-slim eval --checkpoint_path=runs/cifar10 --dataset_dir=data/cifar10
  densenet-slim eval --checkpoint_path=hf:timm/densenet121.tv_in1k --dataset_dir=data/imagenet
  densenet-slim eval --checkpoint_path=runs/cifar10 --dataset_dir=data/cifar10 --follow

docs/evaluation.md describes the outputs.
"""

from typing import TYPE_CHECKING

from densenet_slim.cli import early_checks
from densenet_slim.data import store_factory
from densenet_slim.evaluation.options import ALL_SPLITS, EvalOptions

if TYPE_CHECKING:
    from densenet_slim.evaluation.evaluator import EvalResult

Options = EvalOptions


def run(options: Options) -> "EvalResult":
    """Evaluates a model on a split, writes the metrics and the report to `eval_dir`, and returns the metrics."""
    if not options.follow:  # which waits for a checkpoint
        early_checks.check_model(options.checkpoint_path, options.predict_options)
    store_factory.check_location(
        options, [name for name in [options.dataset_split_name] if name and name != ALL_SPLITS]
    )
    from densenet_slim.evaluation import evaluator

    return evaluator.evaluate_model(options)


main = run
