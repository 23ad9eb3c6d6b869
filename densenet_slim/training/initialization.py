"""The initial weights of a new run: random, or restored from --checkpoint_path."""

import numpy as np

from densenet_slim.checkpoints import class_mapping
from densenet_slim.checkpoints.importers import assembly
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, Weights
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.training import logger
from densenet_slim.training.config import scopes
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.utils.errors import UserError


def create_initial_weights(plan: TrainingPlan, source: LoadedCheckpoint | None) -> Weights:
    """Returns a value for each variable: the one in `source` where it is restored, else the initializer's.

    Raises:
        UserError: If `source` lacks a variable or has another shape, or a frozen variable would stay random.
    """
    initial_weights, options = dict(plan.variables.initial_values), plan.options
    if source is None:
        return initial_weights
    head_names = plan.variables.head_names
    excluded_names = scopes.select_excluded_variables(list(initial_weights), options.checkpoint_exclude_scopes)
    source_weights = dict(source.weights)
    if not excluded_names.issuperset(head_names):
        class_ids = class_mapping.map_class_ids(source.card.class_names, plan.card.class_names)
        source_head = {name: source_weights[name] for name in head_names if name in source_weights}
        has_class_axis = all(value.shape[-1] == source.card.num_classes for value in source_head.values())
        if (
            min(class_ids) >= 0
            and plan.card.task.can_reuse_head(source.card.task)
            and source.declares_task
            and has_class_axis
        ):
            source_weights |= {name: value[..., class_ids] for name, value in source_head.items()}
        else:
            excluded_names.update(head_names)
            outputs = source.card.task.describe_outputs(), plan.card.task.describe_outputs()
            logger.info("Reinitializing the classifier: the checkpoint's %s are not the data's %s.", *outputs)
    if plan.recipe.name == "finetune" and isinstance(plan.card.spec, DenseNetSpec):
        # A zero classifier backpropagates no noise into the pretrained layers.
        initial_weights |= {name: np.zeros_like(initial_weights[name]) for name in head_names}
    restored = {name: source_weights[name] for name in initial_weights.keys() & source_weights.keys() - excluded_names}
    assembly.check_shapes(source.source, restored, plan.variables.shapes)
    missing_names = [name for name in initial_weights if name not in source_weights and name not in excluded_names]
    if missing_names and not options.ignore_missing_vars:
        raise UserError(f"{source.source} lacks {missing_names[0]}; --ignore_missing_vars initializes such variables")
    initialized = restored.keys() | plan.variables.constant_names
    if untrained_names := [name for name in initial_weights if name in plan.frozen_names and name not in initialized]:
        raise UserError(f"{untrained_names[0]} is neither restored nor trained; add its scope to --trainable_scopes")
    logger.info("Fine-tuning from %s (%d of %d variables).", source.source, len(restored), len(initial_weights))
    return initial_weights | restored
