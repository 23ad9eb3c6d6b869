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
    is_head_only = frozen_names.issuperset(variables.shapes.keys() - {*variables.head_names})
    stored = resumed_card.run["settings"]["recipe"] if resumed_card and resumed_card.run else {}
    if resumed_card:
        fits_head = stored.get("fit_head", False)
    else:
        fits_head = restoring.can_fit_head(options, card, variables, weights, len(train)) and is_head_only
    context = dataclasses.replace(context, fits_head=fits_head, is_head_only=is_head_only)
    recipe = recipes.resolve_recipe(name, context, options.overrides)
    if stored.get("name") == name:
        recipe = recipes.restore_constants(recipe, stored)
    if not card.task.uses_label_smoothing and options.label_smoothing is None:
        recipe = recipe.replace(label_smoothing=0)
    if not isinstance(spec, DenseNetSpec):
        _reject_densenet_options(options, recipe, spec.name)
    elif not frozen_names:
        frozen_names = scopes.select_first_blocks(
            list(variables.shapes), int(recipe.frozen_fraction * len(spec.blocks))
        )
    if recipe.class_balance:
        card.task.compute_class_weights(train.get_labels())  # which refuses a task without classes
    frozen_names |= variables.moving_names if recipe.has_frozen_statistics else frozenset()
    return SelectedRecipe(recipe, context, variables, frozen_names, weights)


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
