"""Selects a run's recipe, and the variables that the run restores and trains."""

import dataclasses
from typing import NamedTuple

from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard, Weights
from densenet_slim.data import catalog, store_factory
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.training.config import recipes, restoring, scopes
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.config.recipes import Recipe, RecipeContext
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.inputs.examples import Examples
from densenet_slim.training.variables import NetworkVariables, describe_variables
from densenet_slim.utils.errors import UserError

SMALL_SIDE = 64
# Above either, fitting the classifier would need much memory, and a run has enough steps to train it.
_MAX_FITTED_EXAMPLES = 50_000
_MAX_FITTED_TARGETS = 1 << 23  # examples times outputs


class SelectedRecipe(NamedTuple):
    recipe: Recipe
    context: RecipeContext
    variables: NetworkVariables
    frozen_names: frozenset[str]
    restored_weights: Weights


def select_recipe_name(options: TrainOptions, source: LoadedCheckpoint | None, resumed_card: ModelCard | None) -> str:
    """Returns --recipe, else the resumed run's, else `slim` for a command that slim could run, else the default."""
    if options.recipe:
        return options.recipe
    if resumed_card:
        return _get_recipe_name(resumed_card)
    has_slim_weights = source is None or (source.is_tf_checkpoint and _get_recipe_name(source.card) == "slim")
    is_tfds = (options.dataset_name or "").startswith(catalog.TFDS_PREFIX)
    if has_slim_weights and options.is_slim_command and not is_tfds and not store_factory.is_source(options):
        return "slim"
    return "finetune" if source else "fast"


def _get_recipe_name(card: ModelCard) -> str:
    return card.run["settings"]["recipe"]["name"] if card.run else "slim"


def select_recipe(
    name: str,
    options: TrainOptions,
    cluster: Cluster,
    card: ModelCard,
    train: Examples,
    source: LoadedCheckpoint | None,
    resumed_card: ModelCard | None,
) -> SelectedRecipe:
    """Resolves the recipe `name` for training `card`'s network on `train`. A resumed run keeps its stored variant.

    Raises:
        UserError: If an option does not apply to the network, the task or the initial weights.
    """
    spec = card.spec
    context = RecipeContext(
        train.records.first_split.name,
        len(train),
        max(card.transform.shape) <= SMALL_SIDE,
        cluster.replica_count * options.accumulation_steps,
        options.max_number_of_steps,
        isinstance(spec, DenseNetSpec),
    )
    weight_decay = recipes.resolve_recipe(name, context, options.overrides).weight_decay  # equal in every variant
    variables = describe_variables(card, options.seed, weight_decay)
    frozen_names = scopes.select_frozen_variables(list(variables.shapes), options.trainable_scopes)
    weights = restoring.select_restored_weights(options, card, variables, source) if source else {}
    stored = resumed_card.run["settings"]["recipe"] if resumed_card and resumed_card.run else {}
    if resumed_card:
        context = dataclasses.replace(context, variant=stored.get("variant"))
    elif context.is_densenet and weights.keys() >= (backbone := variables.shapes.keys() - {*variables.head_names}):
        is_head_new = weights.keys() != variables.shapes.keys()
        can_fit_head = is_head_new and len(train) <= min(_MAX_FITTED_EXAMPLES, _MAX_FITTED_TARGETS // card.num_classes)
        context = dataclasses.replace(context, variant=_select_variant(options, frozen_names >= backbone, can_fit_head))
    recipe = recipes.resolve_recipe(name, context, options.overrides)
    if stored.get("name") == name:
        recipe = recipes.restore_constants(recipe, stored)
    if not card.task.uses_label_smoothing and options.label_smoothing is None:
        recipe = recipe.replace(label_smoothing=0)
    if not isinstance(spec, DenseNetSpec):
        _reject_densenet_options(options, recipe, spec.name)
    elif not scopes.split_scopes(options.trainable_scopes):
        frozen_names = scopes.select_first_blocks(
            list(variables.shapes), int(recipe.frozen_fraction * len(spec.blocks))
        )
    if recipe.class_balance:
        card.task.compute_class_weights(train.get_labels())  # which refuses a task without classes
    return SelectedRecipe(recipe, context, variables, frozen_names, weights)


def _select_variant(options: TrainOptions, is_head_only: bool, can_fit_head: bool) -> str | None:
    """Returns the variant of `finetune` for a pretrained DenseNet. A --learning_rate alone is Adam's."""
    is_default = options.optimizer is None and options.learning_rate is None
    if is_head_only:
        return recipes.FITTED_HEAD if is_default and can_fit_head else None
    return recipes.SHORT if is_default or options.optimizer == "muon" else None


def _reject_densenet_options(options: TrainOptions, recipe: Recipe, model_name: str) -> None:
    is_set = {
        "--optimizer=muon": recipe.optimizer == "muon",
        "--progressive_resizing": recipe.progressive_resizing,
        "--dropout_keep_prob": "dropout_keep_prob" in options.overrides,
        "--memory_efficient": options.memory_efficient,
        "--sync_batch_norm": options.sync_batch_norm,
    }
    if flag := next(filter(is_set.get, is_set), None):
        raise UserError(f"{flag} applies to DenseNets only, not to --model_name={model_name}")
