"""Resolves the options, the data and the source checkpoint into a training plan."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from densenet_slim import tasks
from densenet_slim.backends.cuda.trial import Pass
from densenet_slim.backends.gpu_costs import Workload
from densenet_slim.checkpoints import class_mapping, loading, training_set
from densenet_slim.checkpoints.migration.splits import HELD_OUT_KEY
from densenet_slim.checkpoints.model_card import FOLD_KEY, LoadedCheckpoint, ModelCard, Weights
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.settings import PER_IMAGE
from densenet_slim.training import calibration
from densenet_slim.training.config import backend_selection, preprocessing_config, recipe_selection, recipes
from densenet_slim.training.config.backend_selection import ComputeConfig
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.config.recipes import Recipe
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.inputs import example_selection
from densenet_slim.training.inputs.examples import Examples, JoinedSplits
from densenet_slim.training.optimization import schedules
from densenet_slim.training.run_directory.resuming import RestoredCheckpoint
from densenet_slim.training.variables import NetworkVariables
from densenet_slim.transforms.augmentation import Augmentation
from densenet_slim.utils import outputs
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize, to_shape

PREFERS_LATER_KEY = "prefers_later_checkpoint"  # whether best/ takes a later one that is within a standard error
SMALL_MODEL = "densenet_bc_40_24"


class InitialWeights(NamedTuple):
    """The weights that --checkpoint_path selected, and the variables that the run restores from them."""

    path: str
    restored: Weights
    pinned_path: str
    digest: str
    revision: str | None


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """Every setting of a run, with all defaults resolved."""

    options: TrainOptions
    cluster: Cluster
    compute: ComputeConfig
    card: ModelCard
    recipe: Recipe
    augmentation: Augmentation
    train: Examples
    validation: Examples | None
    steps_per_epoch: float
    total_steps: int | None  # the schedule's length; None for an endless run
    resizing_stages: list[tuple[ImageSize, int]]  # each reduced image size, and the step at which it ends
    variables: NetworkVariables
    frozen_names: frozenset[str]  # the variables that are non-trainable or outside --trainable_scopes
    recipe_context: recipes.RecipeContext
    training_set: (
        IdentitySet  # `train`, what the initial weights were trained on, and a fold's held-out validation data
    )
    origin: dict[str, Any]  # the stored settings that the run's first command fixed
    selection_metric: str
    held_out_indices: list[int] | None  # of a migrated run, whose hold-out is stored
    initial_weights: InitialWeights | None  # None for random weights and for a resumed run
    is_resumed: bool

    @property
    def global_batch(self) -> int:
        return self.recipe.batch_size * self.options.accumulation_steps * self.cluster.replica_count

    @property
    def last_step(self) -> float:
        """An integer, or infinity for an endless run."""
        limits = self.total_steps, self.options.max_number_of_steps
        return min((limit for limit in limits if limit is not None), default=math.inf)

    @functools.cached_property
    def class_weights(self) -> np.ndarray | None:
        return self.card.task.compute_class_weights(self.train.get_labels()) if self.recipe.class_balance else None

    @functools.cached_property
    def unmasked_fraction(self) -> float:
        """The fraction of the training labels that are not masked, by which the step divides its loss."""
        return self.card.task.compute_known_fraction(self.train.get_labels()) or 1

    @functools.cached_property
    def validation_fingerprint(self) -> str | None:
        validation = self.validation
        return f"{len(validation)} images (fingerprint {validation.compute_fingerprint()[:8]})" if validation else None

    def get_settings(self) -> dict[str, Any]:
        """Returns the settings that the model card stores under `run.settings`."""
        fields = [field for field in self.options.list_fields(effect="direct") if "base" not in field.metadata]
        return {
            "dataset": f"{self.train.records.first_split.name} {self.options.dataset_split_name}",
            "fingerprint": self.train.records.fingerprint,
            "examples": len(self.train),
            "global_batch": self.global_batch,
            "total_steps": self.total_steps,
            "precision": self.compute.dtype.name,
            "recipe": dataclasses.asdict(self.recipe),
            "augmentation": dataclasses.asdict(self.augmentation),
            "validation": self.validation_fingerprint,
            "split_version": 2 if self.held_out_indices is None else 1,
            **{field.name: getattr(self.options, field.name) for field in fields},
            "selection_metric": self.selection_metric,
            **self.origin,
        }

    def describe_run(self) -> dict[str, Any]:
        """Returns the model card's `run`, without its progress."""
        source_path = self.train.records.first_split.source_path
        run: dict[str, Any] = {
            "settings": self.get_settings(),
            "source_location": source_path and outputs.hash_path(source_path),
        }
        run["training_set"] = self.card.training_set_digest
        if target := self.options.threshold_target:
            run["threshold_target"] = {name: value for name, value in target._asdict().items() if value}
        if self.options.positive_class is not None:
            run["positive_class"] = self.card.class_names.index(self.options.positive_class)
        if self.options.num_folds:
            run[FOLD_KEY] = {"index": self.options.fold_index, "count": self.options.num_folds}
        return run if self.held_out_indices is None else {**run, HELD_OUT_KEY: self.held_out_indices}


def create_plan(
    options: TrainOptions, cluster: Cluster, source: LoadedCheckpoint | None, restored: RestoredCheckpoint | None
) -> TrainingPlan:
    """Returns the plan. `source` is --checkpoint_path's weights, and `restored` is --train_dir's checkpoint.

    Raises:
        UserError: If the data is unreadable, or the options conflict with each other or with the data.
    """
    source_card, resumed_card = source.card if source else None, restored.card if restored else None
    records, fixed_split = example_selection.open_records(options, resumed_card, source_card)
    if records.is_cached:
        _ = records.pixels
    name = recipe_selection.select_recipe_name(options, source, resumed_card)
    if not options.recipe:
        options = dataclasses.replace(options, **recipes.add_optimizer_rate(name, options.overrides))
    card, augmentation = _create_card(options, records, name, resumed_card or source_card, resumed_card is not None)
    trained_on = _get_earlier_training_set(options, records, source, restored)
    if options.num_folds and source:
        example_selection.check_folds_are_untrained(records, trained_on, source.source)
    select = functools.partial(
        example_selection.select_examples, records=records, card=card, recipe=name, trained_on=trained_on
    )
    train, validation = select(options, fixed_split=fixed_split)
    calibration.check_target(options, card.task, validation, lambda fold_options: select(fold_options)[1])
    if options.num_folds and validation and validation.records is records:  # or eval would score it as out of fold
        trained_on = trained_on.union(validation.get_identities())
    trained_on, initial_card = trained_on.union(train.get_identities()), resumed_card or source_card
    task = card.task.adapt_to_training(train.get_labels(), initial_card.task if initial_card else None)
    card = dataclasses.replace(card, task=task, training_set_digest=training_set.compute_digest(trained_on))
    recipe, context, variables, frozen_names, weights = recipe_selection.select_recipe(
        name, options, cluster, card, train, source, resumed_card
    )
    total_steps, steps_per_epoch = context.get_total_steps(recipe), context.get_steps_per_epoch(recipe)
    if total_steps is None and recipe.learning_rate_decay_type in ("linear", "steps"):
        raise UserError(f"{recipe.learning_rate_decay_type} decay needs --num_epochs or --max_number_of_steps")
    if options.early_stopping_patience and validation is None:
        raise UserError("--early_stopping_patience needs validation data; set --validation_fraction")
    epochs = (total_steps or 0) / steps_per_epoch
    augmentation = preprocessing_config.adjust_augmentation(augmentation, recipe, records, epochs)
    workload = Workload.from_network(variables.shapes, variables.outputs, recipe.batch_size, is_training=True)
    jit_compile = backend_selection.should_compile(options, cluster, workload, total_steps)
    stages = schedules.list_resizing_stages(total_steps, card.transform.size, card.spec)
    if recipe.progressive_resizing and "progressive_resizing" not in options.overrides:
        if resumed_card and resumed_card.run:  # whose hardware decided
            is_resized = resumed_card.run["settings"]["recipe"]["progressive_resizing"]
        else:
            is_resized = not cluster.on_gpu or backend_selection.is_resizing_faster(workload, jit_compile, stages, card)
        recipe = recipe.replace(progressive_resizing=is_resized)
    stages = stages if recipe.progressive_resizing else []
    validation_batch = min(recipe.batch_size, math.ceil(len(validation or ()) / cluster.replica_count))
    passes = [
        Pass((batch_size, *to_shape(size), card.transform.network_channels), is_training)
        for size in (card.transform.size, *dict(stages))
        for batch_size, is_training in ((recipe.batch_size, True), (validation_batch, False))
        if batch_size
    ]
    compute = backend_selection.select_backend(
        options, cluster, card.spec, recipe, jit_compile, workload, passes, frozen_names
    )
    metric = _choose_selection_metric(options, card, train, resumed_card)
    return TrainingPlan(
        options,
        cluster,
        compute,
        card,
        recipe,
        augmentation,
        train,
        validation,
        steps_per_epoch,
        total_steps,
        stages,
        variables,
        frozen_names | variables.constant_names,
        context,
        trained_on,
        _get_origin(options, source, resumed_card, recipe.variant is not None or metric == "balanced_accuracy"),
        metric,
        fixed_split.held_out_indices.tolist() if fixed_split else None,
        InitialWeights(source.source, weights, source.pinned_path, source.compute_digest(), source.revision)
        if source
        else None,
        restored is not None,
    )


def _choose_selection_metric(
    options: TrainOptions, card: ModelCard, train: Examples, resumed_card: ModelCard | None
) -> str:
    stored = resumed_card.run["settings"]["selection_metric"] if resumed_card and resumed_card.run else None
    # With a target, the threshold is fitted afterwards, so the ranking of the images is what matters.
    default = "auroc" if options.threshold_target else card.task.choose_selection_metric(train.get_labels())
    metric, choices = options.selection_metric or stored or default, ["loss", *card.task.selection_metrics]
    if metric not in choices:
        raise UserError(
            f"--selection_metric={metric} does not apply to {card.task.title}; choose from {', '.join(choices)}"
        )
    return metric


def _get_earlier_training_set(
    options: TrainOptions, records: JoinedSplits, source: LoadedCheckpoint | None, restored: RestoredCheckpoint | None
) -> IdentitySet:
    if restored and not restored.card.run:  # slim trains on the whole split
        return IdentitySet.from_hashes(records.content_hashes, records.group_hashes)
    if restored:
        return example_selection.read_earlier_training_set(options, restored.prefix, restored.card)
    return example_selection.read_earlier_training_set(options, source.source, source.card) if source else IdentitySet()


def _get_origin(
    options: TrainOptions, source: LoadedCheckpoint | None, resumed_card: ModelCard | None, has_noisy_scores: bool
) -> dict[str, Any]:
    """`has_noisy_scores` is whether the checkpoints typically differ by less than validation can measure."""
    if resumed_card is None:
        pinned = {"pinned_initial_weights": options.describe_initial_weights(source.pinned_path)} if source else {}
        prefers_later = has_noisy_scores and not options.selection_metric
        return {"initial_weights": options.describe_initial_weights(), **pinned, PREFERS_LATER_KEY: prefers_later}
    settings = resumed_card.run["settings"] if resumed_card.run else {}
    return {
        key: settings[key] for key in settings.keys() & {"initial_weights", "pinned_initial_weights", PREFERS_LATER_KEY}
    }


def _create_card(
    options: TrainOptions, records: JoinedSplits, recipe: str, source_card: ModelCard | None, resuming: bool
) -> tuple[ModelCard, Augmentation]:
    data = records.first_split
    side = max(to_shape(options.train_image_size or records.image_size or 224))
    is_small = recipe != "slim" and side <= recipe_selection.SMALL_SIDE
    default = ("densenet_bc_100_12" if recipe == "paper" else SMALL_MODEL) if is_small else "densenet121"
    is_inherited = source_card and options.model_name in (None, source_card.spec.name)
    spec = source_card.spec if source_card and is_inherited else loading.resolve_spec(options.model_name or default)
    if source_card and source_card.spec.name == spec.name:
        spec = source_card.spec
    transform, augmentation = preprocessing_config.select_preprocessing(
        options, records, recipe, spec, source_card, resuming
    )
    loading.check_image_size(spec, transform.size)
    if options.labels_offset >= data.num_classes or (options.labels_offset and data.task.label_shape):
        raise UserError(
            f"--labels_offset={options.labels_offset} is invalid for the data's {data.task.describe_outputs()}"
        )
    names = data.class_names[options.labels_offset :]
    if source_card and names[0] == class_mapping.BACKGROUND and 0 not in data.task.list_used_classes(data.labels):
        # Slim's 1001 ImageNet classes lose their unused background class on weights with 1000.
        class_ids = class_mapping.map_class_ids(source_card.class_names, names).tolist()
        names = names[1:] if class_ids == list(range(-1, source_card.num_classes)) else names
    task = tasks.TASKS[data.task.name].from_class_names(names).select_positive_class(options.positive_class)
    is_per_image = data.is_scaled_per_image or options.intensity_range == PER_IMAGE
    inherited_range = source_card.intensity_range if source_card and not is_per_image else None
    settings = data.settings.encode_for_model(is_grouped=bool(records.group_hashes.any()))
    return ModelCard(spec, transform, task, None, data.intensity_range or inherited_range, settings), augmentation
