"""The named recipes: optimizer, schedule, regularization and length. Imports no TensorFlow."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from densenet_slim.utils.errors import UserError

OPTIMIZERS = ("adadelta", "adagrad", "adam", "ftrl", "momentum", "rmsprop", "sgd", "nesterov", "muon")
DECAY_TYPES = ("exponential", "fixed", "polynomial", "linear", "steps")
_ADAM_RATE = 3e-3  # for training from random weights


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults are slim's. A field that is also a flag has the flag's name and meaning."""

    name: str = "slim"
    batch_size: int = 32
    num_epochs: float | None = None

    optimizer: str = "rmsprop"
    weight_decay: float = 0.00004
    opt_epsilon: float = 1.0
    momentum: float = 0.9
    rmsprop_decay: float = 0.9
    rmsprop_momentum: float = 0.9
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adadelta_rho: float = 0.95
    adagrad_initial_accumulator_value: float = 0.1
    ftrl_initial_accumulator_value: float = 0.1
    ftrl_learning_rate_power: float = -0.5
    ftrl_l1: float = 0.0
    ftrl_l2: float = 0.0

    learning_rate: float = 0.01
    learning_rate_decay_type: str = "exponential"
    num_epochs_per_decay: float = 2.0
    learning_rate_decay_factor: float = 0.94
    end_learning_rate: float = 0.0001
    warmup_epochs: float = 0.0

    label_smoothing: float = 0.0
    moving_average_decay: float = 0.0
    dropout_keep_prob: float = 1.0
    class_balance: bool = False
    augment: bool = True
    flip: bool = True
    mixup: bool = False
    cutmix: bool = False
    rand_augment: float = 0.0
    progressive_resizing: bool = False

    decay_everything: bool = False  # weight decay on normalization and biases too
    milestones: tuple[float, ...] = (0.5, 0.75)  # the fractions of the run at which `steps` divides the rate by 10
    norm_rate: float = 1.0  # the learning rates of normalization and of the classifier, as multiples of the kernels'
    head_rate: float = 1.0


_FIELDS = [field.name for field in dataclasses.fields(Recipe)]
# Slim's optimizer and schedule flags.
SLIM_FLAGS = tuple(_FIELDS[_FIELDS.index("optimizer") : _FIELDS.index("label_smoothing")])
_OTHER_SLIM_FLAGS = ("batch_size", "label_smoothing", "moving_average_decay")
_VALUES_THAT_SLIM_LACKS = ("nesterov", "muon", "linear", "steps")


@dataclasses.dataclass(frozen=True)
class RecipeContext:
    """The properties of the data, the cluster and the network that a recipe's defaults depend on."""

    dataset_name: str
    example_count: int
    small_images: bool
    batches_per_step: int  # clones times workers times accumulation steps
    max_steps: int | None
    is_densenet: bool = True

    def get_total_steps(self, recipe: Recipe) -> int | None:
        """Returns the number of steps that the schedule spans, or None for an endless run."""
        if recipe.num_epochs is None:
            return self.max_steps
        return max(1, round(recipe.num_epochs * self.get_steps_per_epoch(recipe)))

    def get_steps_per_epoch(self, recipe: Recipe) -> float:
        return self.example_count / (recipe.batch_size * self.batches_per_step)


def is_slim_schedule(overrides: Mapping[str, Any]) -> bool:
    """Returns whether `overrides` sets an optimizer or schedule flag, and has no flag or value that slim lacks."""
    has_slim_flags = overrides.keys() <= {*SLIM_FLAGS, *_OTHER_SLIM_FLAGS}
    has_slim_values = not any(value in _VALUES_THAT_SLIM_LACKS for value in overrides.values())
    return has_slim_flags and has_slim_values and not overrides.keys().isdisjoint(SLIM_FLAGS)


def add_optimizer_rate(name: str, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds a learning rate if `overrides` sets an optimizer that the rate of the recipe `name` does not suit."""
    optimizer = overrides.get("optimizer")
    if optimizer in ("adam", "rmsprop"):
        return {"learning_rate": _ADAM_RATE, **overrides} if name == "fast" else overrides
    if optimizer in (None, "muon") or name not in ("fast", "finetune"):
        return overrides
    return {"learning_rate": Recipe.learning_rate, **overrides}


def resolve_recipe(name: str, context: RecipeContext, overrides: Mapping[str, Any]) -> Recipe:
    """Returns the recipe `name` for `context`, with the fields in `overrides` replaced.

    Raises:
        UserError: For an unknown recipe, optimizer or decay type.
    """
    choices = {"recipe": NAMES, "optimizer": OPTIMIZERS, "learning_rate_decay_type": DECAY_TYPES}
    for flag, value in {**overrides, "recipe": name}.items():
        if flag in choices and value not in choices[flag]:
            raise UserError(f"unknown --{flag}={value}; choose from {', '.join(choices[flag])}")
    if context.max_steps and "num_epochs" not in overrides:
        overrides = {**overrides, "num_epochs": None}
    recipe = _RECIPES[name](context, overrides)
    if overrides.get("optimizer", recipe.optimizer) != recipe.optimizer:
        recipe = dataclasses.replace(recipe, norm_rate=1, head_rate=1)
    return dataclasses.replace(recipe, **overrides)


def restore_constants(recipe: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """Returns `recipe` with a resumed run's `stored` values of the fields that no flag sets."""
    constants = {name: stored[name] for name in ("decay_everything", "norm_rate", "head_rate")}
    return dataclasses.replace(recipe, milestones=tuple(stored["milestones"]), **constants)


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
    return recipe if context.small_images else dataclasses.replace(recipe, num_epochs=90, milestones=(1 / 3, 2 / 3))


def _set_length(
    recipe: Recipe, context: RecipeContext, overrides: Mapping[str, Any], epochs: float, steps: int
) -> tuple[Recipe, int]:
    """Returns the recipe with `num_epochs` set, and its step count. The default is `epochs`, at least `steps` steps."""
    recipe = dataclasses.replace(recipe, batch_size=overrides.get("batch_size", recipe.batch_size))
    epochs = overrides.get("num_epochs", max(epochs, math.ceil(steps / context.get_steps_per_epoch(recipe))))
    recipe = dataclasses.replace(recipe, num_epochs=epochs)
    return recipe, context.get_total_steps(recipe) or steps


def _add_warmup(recipe: Recipe, context: RecipeContext, steps: int) -> Recipe:
    return dataclasses.replace(recipe, warmup_epochs=0.1 * steps / context.get_steps_per_epoch(recipe))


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
    base = dataclasses.replace(_LINEAR_DECAY, name="fast", optimizer="muon", momentum=0.8, progressive_resizing=True)
    base = dataclasses.replace(base, batch_size=64 if context.small_images else 32, norm_rate=0.15, head_rate=0.3)
    recipe, steps = _set_length(base, context, overrides, epochs=20, steps=300)
    if not context.is_densenet:  # Muon needs a normalization after each kernel, and resizing needs global pooling
        recipe = dataclasses.replace(recipe, optimizer="adam", progressive_resizing=False, norm_rate=1, head_rate=1)
        return _add_warmup(dataclasses.replace(recipe, learning_rate=_ADAM_RATE), context, steps)
    # A Muon step rotates each kernel by about the learning rate, so a longer run uses a smaller rate.
    return dataclasses.replace(recipe, learning_rate=min(0.15, 0.06 * (steps / 1000) ** -0.4))


def _create_finetune_recipe(context: RecipeContext, overrides: Mapping[str, Any]) -> Recipe:
    base = dataclasses.replace(_LINEAR_DECAY, name="finetune", learning_rate=1.5e-4, norm_rate=10, head_rate=20)
    recipe, steps = _set_length(base, context, overrides, epochs=5, steps=60)
    return _add_warmup(recipe, context, steps)


_RECIPES = {
    "fast": _create_fast_recipe,
    "paper": _create_paper_recipe,
    "finetune": _create_finetune_recipe,
    "slim": _create_slim_recipe,
}
NAMES = tuple(_RECIPES)
