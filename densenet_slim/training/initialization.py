"""The initial weights of a new run: random, or restored from --checkpoint_path."""

import numpy as np

from densenet_slim.checkpoints.model_card import Weights
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.training import logger
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.training.config.recipes import FITTED_HEAD
from densenet_slim.utils.errors import UserError


def create_initial_weights(plan: TrainingPlan) -> Weights:
    """Returns a value for each variable: the restored one, else the initializer's.

    Raises:
        UserError: If a frozen variable would stay random.
    """
    weights, source = dict(plan.variables.initial_values), plan.initial_weights
    if source is None:
        return weights
    if plan.recipe.name == "finetune" and isinstance(plan.card.spec, DenseNetSpec):
        # A zero classifier backpropagates no noise into the pretrained layers.
        weights |= {name: np.zeros_like(weights[name]) for name in plan.variables.head_names}
    initialized = {*source.restored, *plan.variables.constant_names}
    initialized.update(plan.variables.head_names if plan.recipe.variant == FITTED_HEAD else ())
    if untrained_names := [name for name in weights if name in plan.frozen_names and name not in initialized]:
        raise UserError(f"{untrained_names[0]} is neither restored nor trained; add its scope to --trainable_scopes")
    logger.info("Fine-tuning from %s (%d of %d variables).", source.path, len(source.restored), len(weights))
    return weights | source.restored
