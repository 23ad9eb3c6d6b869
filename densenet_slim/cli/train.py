"""Trains or fine-tunes a network. Running the same command again resumes.

  densenet-slim train --dataset_dir=data/cifar10 --train_dir=runs/cifar10
  densenet-slim train --dataset_dir=photos --train_dir=runs/photos --checkpoint_path=hf:timm/densenet121.tv_in1k

A flag without a default takes its value from the recipe; docs/training.md lists them.
"""

import sys

from densenet_slim.cli import early_checks
from densenet_slim.training.config.options import TrainingResult, TrainOptions

Options = TrainOptions


def run(options: Options) -> TrainingResult:
    """Starts the run in `train_dir`, or resumes it, and returns its checkpoints and scores."""
    from densenet_slim.training import cross_validation, trainer

    has_all_folds = options.num_folds and options.fold_index is None
    return (cross_validation.train_folds if has_all_folds else trainer.train_model)(options)


def main(options: Options) -> None:
    """Configures TensorFlow's devices and threads, and trains. After a signal, exits with 128 + its number."""
    early_checks.check_training_inputs(options)
    from densenet_slim.training import distribution

    distribution.configure_process(options)
    if signal_number := run(options).signal_number:
        sys.exit(128 + signal_number)
