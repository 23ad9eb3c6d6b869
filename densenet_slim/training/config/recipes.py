"""The named recipes: optimizer, schedule, regularization and length. Imports no TensorFlow."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from densenet_slim.training.config.options import TrainOptions

SHORT, FITTED_HEAD = "short", "fitted_head"
_ADAM_RATE = 3e-3  # for training from random weights
_RecipeFlags: Any = dataclasses.make_dataclass(
    "_RecipeFlags",
    [(x.name, Any, x.metadata["base"]) for x in TrainOptions.list_recipe_fields()],
    frozen=True,
    kw_only=True,
)


@dataclasses.dataclass(frozen=True)
class Recipe(_RecipeFlags):
    """It has a field for each flag in `TrainOptions.list_recipe_fields`, and those below. The defaults are slim's."""

    name: str = "slim"
    decay_everything: bool = False  # weight decay on normalization and biases too
    milestones: tuple[float, ...] = (0.5, 0.75)  # the fractions of the run at which `steps` divides the rate by 10
    norm_rate: float = 1.0  # the learning rates of normalization and of the classifier, as multiples of the kernels'
    head_rate: float = 1.0
    frozen_fraction: float = 0.0  # of the dense blocks, from the input on, unless --trainable_scopes is set
    variant: str | None = None  # of `finetune`: SHORT, FITTED_HEAD, or None for Adam on every layer

    def replace(self, **changes: Any) -> "Recipe":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class RecipeContext:
    """The properties of the data, the cluster and the network that a recipe's defaults depend on."""

    dataset_name: str
    example_count: int
    small_images: bool
    batches_per_step: int  # clones times workers times accumulation steps
    max_steps: int | None
    is_densenet: bool = True
    variant: str | None = None  # of `finetune`

    def get_total_steps(self, recipe: Recipe) -> int | None:
        """Returns the number of steps that the schedule spans, or None for an endless run."""
        if recipe.num_epochs is None:
            return self.max_steps
        return max(1, round(recipe.num_epochs * self.get_steps_per_epoch(recipe))) if recipe.num_epochs else 0

    def get_steps_per_epoch(self, recipe: Recipe) -> float:
        return self.example_count / (recipe.batch_size * self.batches_per_step)


def add_optimizer_rate(name: str, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds a learning rate if `overrides` sets an optimizer that the rate of the recipe `name` does not suit."""
    optimizer = overrides.get("optimizer")
    if optimizer in ("adam", "rmsprop"):
        return {"learning_rate": _ADAM_RATE, **overrides} if name == "fast" else overrides
    if optimizer in (None, "muon") or name not in ("fast", "finetune"):
        return overrides
    return {"learning_rate": Recipe.learning_rate, **overrides}


def resolve_recipe(name: str, context: RecipeContext, overrides: Mapping[str, Any]) -> Recipe:
    """Returns the recipe `name` for `context`, with the fields in `overrides` replaced."""
    if context.max_steps and "num_epochs" not in overrides:
        overrides = {**overrides, "num_epochs": None}
    recipe = _RECIPES[name](context, overrides)
    if overrides.get("optimizer", recipe.optimizer) != recipe.optimizer:
        recipe = recipe.replace(norm_rate=1, head_rate=1)
    return recipe.replace(**overrides)


def restore_constants(recipe: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """Returns `recipe` with a resumed run's `stored` values of the fields that no flag sets."""
    constants = {name: stored.get(name, getattr(Recipe, name)) for name in Recipe.__annotations__}
    return recipe.replace(**constants | {"milestones": tuple(stored["milestones"])})


def _create_slim_recipe(context: RecipeContext, overrides: Mapping[str, Any]) -> Recipe:
    return Recipe(rmsprop_momentum=overrides.get("momentum", Recipe.momentum))  # pudae's rmsprop reads --momentum


def _create_paper_recipe(context: RecipeContext, overrides: Mapping[str, Any]) -> Recipe:
    is_svhn = "svhn" in context.dataset_name
    augment = overrides.get("augment", not is_svhn)
    recipe = Recipe(
        "paper",
        batch_size=max(1, (64 if context.small_images else 256) // context.batches_per_step),
        num_epochs=40 if is_svhn else 300,
        optimizer="nesterov",
        learning_rate=0.1,
        learning_rate_decay_type="steps",
        weight_decay=1e-4,
        decay_everything=True,
        augment=augment,
        dropout_keep_prob=1.0 if augment else 0.8,
    )
    return recipe if context.small_images else recipe.replace(num_epochs=90, milestones=(1 / 3, 2 / 3))


def _set_length(
    recipe: Recipe, context: RecipeContext, overrides: Mapping[str, Any], epochs: float, steps: int
) -> tuple[Recipe, int]:
    """Returns the recipe with `num_epochs` set, and its step count. The default is `epochs`, at least `steps` steps."""
    recipe = recipe.replace(batch_size=overrides.get("batch_size", recipe.batch_size))
    epochs = overrides.get("num_epochs", max(epochs, math.ceil(steps / context.get_steps_per_epoch(recipe))))
    recipe = recipe.replace(num_epochs=epochs)
    return recipe, context.get_total_steps(recipe) or steps


def _add_warmup(recipe: Recipe, context: RecipeContext, steps: int) -> Recipe:
    return recipe.replace(warmup_epochs=0.1 * steps / context.get_steps_per_epoch(recipe))


# The settings that `fast` and `finetune` share.
_LINEAR_DECAY = Recipe(
    optimizer="adam",
    weight_decay=0,
    opt_epsilon=1e-8,
    adam_beta2=0.99,
    learning_rate_decay_type="linear",
    label_smoothing=0.1,
)


def _create_fast_recipe(context: RecipeContext, overrides: Mapping[str, Any]) -> Recipe:
    base = _LINEAR_DECAY.replace(name="fast", optimizer="muon", momentum=0.8, progressive_resizing=True)
    base = base.replace(batch_size=64 if context.small_images else 32, norm_rate=0.15, head_rate=0.3)
    recipe, steps = _set_length(base, context, overrides, epochs=20, steps=300)
    if not context.is_densenet:  # Muon needs a normalization after each kernel, and resizing needs global pooling
        recipe = recipe.replace(optimizer="adam", progressive_resizing=False, norm_rate=1, head_rate=1)
        return _add_warmup(recipe.replace(learning_rate=_ADAM_RATE), context, steps)
    # A Muon step rotates each kernel by about the learning rate, so a longer run uses a smaller rate.
    return recipe.replace(learning_rate=min(0.15, 0.06 * (steps / 1000) ** -0.4))


def _create_finetune_recipe(context: RecipeContext, overrides: Mapping[str, Any]) -> Recipe:
    base = _LINEAR_DECAY.replace(name="finetune", variant=context.variant, learning_rate=1.5e-4)
    if context.variant == FITTED_HEAD:
        recipe, steps = _set_length(base, context, overrides, epochs=0, steps=0)
    elif context.variant == SHORT:
        # A `head_rate` several times as high lost accuracy on held-out photos.
        base = base.replace(optimizer="muon", momentum=0.8, norm_rate=0.1, head_rate=0.07)
        base = base.replace(batch_size=16 if context.example_count < 2000 else 32)
        recipe, steps = _set_length(base, context, overrides, epochs=3, steps=20)
        recipe = recipe.replace(
            learning_rate=min(0.02, 0.015 * (steps / 90) ** -0.4),
            frozen_fraction=0.5 if steps <= 400 else 0.25 if steps <= 2000 else 0,
        )
    else:
        recipe, steps = _set_length(base.replace(norm_rate=10, head_rate=20), context, overrides, epochs=5, steps=60)
    return _add_warmup(recipe, context, steps)


_RECIPES = {
    "fast": _create_fast_recipe,
    "paper": _create_paper_recipe,
    "finetune": _create_finetune_recipe,
    "slim": _create_slim_recipe,
}
