"""Decides which variables a new run restores from --checkpoint_path, and whether it fits the classifier."""

from densenet_slim.checkpoints import class_mapping
from densenet_slim.checkpoints.importers import assembly
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard, Weights
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.training import logger
from densenet_slim.training.config import scopes
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.variables import NetworkVariables
from densenet_slim.utils.errors import UserError

# Above either, the fit would need much memory, and a run has enough steps to train the classifier.
_MAX_FITTED_EXAMPLES = 50_000
_MAX_FITTED_TARGETS = 1 << 23  # examples times outputs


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


def can_fit_head(
    options: TrainOptions, card: ModelCard, variables: NetworkVariables, restored: Weights, example_count: int
) -> bool:
    """Returns whether the classifier is all that is not `restored`, and the data is within the limits of a fit.

    Raises:
        UserError: If --fit_head is set, and the run has no restored DenseNet, or too many images.
    """
    new_names = variables.shapes.keys() - restored.keys()
    has_embeddings = isinstance(card.spec, DenseNetSpec) and new_names <= set(variables.head_names)
    if options.fit_head and not has_embeddings:
        raise UserError("--fit_head needs a DenseNet whose layers are all restored from --checkpoint_path")
    limit = min(_MAX_FITTED_EXAMPLES, _MAX_FITTED_TARGETS // card.num_classes)
    if options.fit_head and example_count > limit:
        raise UserError(f"--fit_head takes at most {limit:,} images of these classes, not {example_count:,}; omit it")
    return has_embeddings and bool(new_names) and example_count <= limit
