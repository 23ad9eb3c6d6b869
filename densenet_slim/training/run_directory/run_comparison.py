"""Compares a command with the run that it would resume."""

import dataclasses
import json
from typing import Any

from densenet_slim.checkpoints.importers import assembly
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data.settings import format_intensity_range
from densenet_slim.training import logger
from densenet_slim.training.config import recipes
from densenet_slim.training.config.options import OPTIMIZERS, TrainOptions
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.training.config.scopes import split_scopes
from densenet_slim.training.optimization import optimizers
from densenet_slim.training.run_directory.resuming import RestoredCheckpoint
from densenet_slim.training.variables import KERNELS
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import format_image_size

# The flags that are stored as they are. A run that lacks one had its default.
_FLAGS = {field.name: field for field in TrainOptions.list_fields(effect="direct")}
_FREE_SETTINGS = {"--precision", *(f"--{field.name}" for field in TrainOptions.list_fields(resume="any"))}
# What slim's Saver cannot restore after a change, and what decides `best/`. Slim accepts every other change.
_SLIM_FIXED_SETTINGS = {"network", "task", "number of classes", "list of classes", "recipe"}
_SLIM_FIXED_SETTINGS |= {f"--{field.name}" for field in TrainOptions.list_fields(resume="equal")}
_DATA_SETTINGS = {"data set", "number of training images", "validation set"}


def check_same_run(restored: RestoredCheckpoint, plan: TrainingPlan) -> set[str]:
    """Logs each accepted difference between `plan` and the run that wrote `restored`, and returns their names.

    Raises:
        UserError: Naming every difference that is not accepted.
    """
    if restored.card.run:
        settings = restored.card.run["settings"]
        stored = _describe_run(restored.card, settings)
        current = _describe_run(plan.card, _get_settings_at_length(plan, settings))
    else:
        stored, current = _describe_slim_run(restored, plan), {"network": plan.card.spec.name}
        current["--optimizer"] = plan.recipe.optimizer
    changed = [name for name, value in stored.items() if current.get(name, value) != value]
    differences = {name: f"its {name} is {stored[name]}, and this command's is {current[name]}" for name in changed}
    accepted = _FREE_SETTINGS
    if plan.recipe.name == stored.get("recipe") == "slim":
        accepted = stored.keys() - _SLIM_FIXED_SETTINGS - (_DATA_SETTINGS if plan.options.num_folds else set())
    refused = [name for name in changed if name not in accepted]
    if "recipe" in refused:  # which explains the differences in its fields
        refused = [name for name in refused if not hasattr(recipes.Recipe, name.removeprefix("--"))]
    if refused:
        raise UserError(
            f"cannot resume {restored.prefix}: {'; '.join(differences[name] for name in refused)}. Repeat the run's "
            "settings, or use another --train_dir, with --checkpoint_path to start from these weights"
        )
    assembly.check_shapes(restored.prefix, restored.tensors, plan.variables.shapes)
    if missing := [name for name in plan.variables.shapes if name not in restored.tensors]:
        raise UserError(f"cannot resume {restored.prefix}: it lacks {missing[0]}")
    logger.info("Resuming from %s%s.", restored.prefix, ", not --checkpoint_path" * bool(plan.options.checkpoint_path))
    for name in changed:
        logger.info("Changing %s from %s to %s.", name, stored[name], current[name])
    if restored.card.run and (steps := restored.card.run["settings"]["total_steps"]) != plan.total_steps:
        logger.info("The schedule now spans %s steps; it spanned %s.", plan.total_steps, steps)
    return set(changed)


def _get_settings_at_length(plan: TrainingPlan, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the plan's settings for the stored run's length, from which a recipe derives its rate and warm-up."""
    settings, overrides = plan.get_settings(), plan.options.overrides
    context = dataclasses.replace(
        plan.recipe_context, example_count=stored["examples"], max_steps=stored["total_steps"]
    )
    recipe = recipes.resolve_recipe(
        plan.recipe.name, context, {**overrides, "num_epochs": stored["recipe"]["num_epochs"]}
    )
    settings["recipe"] |= {"learning_rate": recipe.learning_rate, "warmup_epochs": recipe.warmup_epochs}
    if plan.options.describe_initial_weights() not in (None, stored.get("pinned_initial_weights")):
        settings["initial_weights"] = plan.options.describe_initial_weights()
    return settings


def _describe_run(card: ModelCard, settings: dict[str, Any]) -> dict[str, object]:
    """Returns the settings that affect the result, other than the length, by their names in messages."""
    settings = json.loads(json.dumps(settings))  # tuples become lists, as in a stored card
    recipe = {key: float(f"{x:.12g}") if isinstance(x, float) else x for key, x in settings["recipe"].items()}
    description: dict[str, object] = {
        "network": card.spec.name,
        "data set": f"{settings['dataset']} (fingerprint {settings['fingerprint'][:8]})",
        "task": card.task.title,
        "number of classes": card.num_classes,
        "list of classes": ", ".join(card.class_names),
        "number of training images": settings["examples"],
        "image size": format_image_size(card.transform.size),
        "--intensity_window": format_intensity_range(card.intensity_range),
        "recipe": recipe.pop("name"),
        "global batch": settings["global_batch"],
        "--precision": settings["precision"],
    }
    stored = {name: field.metadata.get("base", field.default) for name, field in _FLAGS.items()} | settings | recipe
    stored["trainable_scopes"] = ",".join(sorted(split_scopes(stored["trainable_scopes"]))) or None
    description |= {f"--{name}": stored[name] for name in [*_FLAGS, *recipe] if name != "num_epochs"}
    description |= {f"preprocessing {key}": value for key, value in vars(card.transform).items() if key != "size"}
    for key, value in settings["augmentation"].items():
        if key not in recipe and key != "erase":  # which follows the length
            description[f"augmentation {key}"] = value
    optional_names = {"validation": "validation set", "initial_weights": "--checkpoint_path"}
    return description | {name: settings[key] for key, name in optional_names.items() if key in settings}


def _describe_slim_run(restored: RestoredCheckpoint, plan: TrainingPlan) -> dict[str, object]:
    """Returns the network of a checkpoint without a model card, and its optimizer if it has slots."""
    description: dict[str, object] = {"network": restored.card.spec.name}
    suffixes = {name.rpartition("/")[2] for name in restored.tensors}
    for optimizer in (plan.recipe.optimizer, *OPTIMIZERS):
        if suffixes & optimizers.get_initial_slots(recipes.Recipe(optimizer=optimizer), KERNELS).keys():
            return description | {"--optimizer": optimizer}
    return description
