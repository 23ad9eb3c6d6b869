"""Decides which variables a new run restores from --checkpoint_path."""

from densenet_slim.checkpoints import class_mapping
from densenet_slim.checkpoints.importers import assembly
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard, Weights
from densenet_slim.training import logger
from densenet_slim.training.config import scopes
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.variables import NetworkVariables
from densenet_slim.utils.errors import UserError


def select_restored_weights(
    options: TrainOptions, card: ModelCard, variables: NetworkVariables, source: LoadedCheckpoint
) -> Weights:
    """Returns the variables to take from `source`, with a reused classifier in the order of the card's classes.

    Raises:
        UserError: If `source` lacks a variable that is not excluded.
    """
    names, head_names, weights = list(variables.shapes), variables.head_names, dict(source.weights)
    excluded_names = scopes.select_excluded_variables(names, options.checkpoint_exclude_scopes)
    if not excluded_names.issuperset(head_names):
        class_ids = class_mapping.map_class_ids(source.card.class_names, card.class_names)
        head = {name: weights[name] for name in head_names if name in weights}
        has_class_axis = all(value.shape[-1] == source.card.num_classes for value in head.values())
        is_same_task = source.declares_task and card.task.can_reuse_head(source.card.task)
        if min(class_ids) >= 0 and is_same_task and has_class_axis:
            weights |= {name: value[..., class_ids] for name, value in head.items()}
        else:
            excluded_names.update(head_names)
            outputs = source.card.task.describe_outputs(), card.task.describe_outputs()
            logger.info("Reinitializing the classifier: the checkpoint's %s are not the data's %s.", *outputs)
    restored = {name: weights[name] for name in names if name in weights and name not in excluded_names}
    assembly.check_shapes(source.source, restored, variables.shapes)
    missing_names = [name for name in names if name not in weights and name not in excluded_names]
    if missing_names and not options.ignore_missing_vars:
        raise UserError(f"{source.source} lacks {missing_names[0]}; --ignore_missing_vars initializes such variables")
    return restored
