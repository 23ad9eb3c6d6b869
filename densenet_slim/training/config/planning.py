"""Resolves the options, the data and the source checkpoint into a training plan."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from densenet_slim.backends.cuda.trial import Pass
from densenet_slim.backends.gpu_costs import Workload
from densenet_slim.checkpoints import class_mapping, loading
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard
from densenet_slim.data import catalog
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.options import PER_IMAGE
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.training import calibration, losses
from densenet_slim.training.config import backend_selection, preprocessing_config, recipes, scopes
from densenet_slim.training.config.backend_selection import ComputeConfig
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.config.recipes import Recipe
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.inputs import example_selection
from densenet_slim.training.inputs.examples import Examples, JoinedSplits
from densenet_slim.training.optimization import schedules
from densenet_slim.training.run_directory.resuming import RestoredCheckpoint
from densenet_slim.training.variables import NetworkVariables, describe_variables
from densenet_slim.transforms.augmentation import Augmentation
from densenet_slim.transforms.image_size import ImageSize, to_shape
from densenet_slim.utils.errors import UserError

SMALL_SIDE = 64
SMALL_MODEL = "densenet_bc_40_24"


class InitialWeights(NamedTuple):
    """Identifies the weights that --checkpoint_path selected."""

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
    training_set: IdentitySet  # `train`, what the initial weights were trained on, and a fold's carved validation data
    origin: dict[str, Any]  # the stored settings that the run's first command fixed
    initial_weights: InitialWeights | None  # None for random weights and for a resumed run

    @property
    def global_batch(self) -> int:
        return self.recipe.batch_size * self.options.accumulation_steps * self.cluster.replica_count

    @property
    def last_step(self) -> int | None:
        return min(filter(None, (self.total_steps, self.options.max_number_of_steps)), default=None)

    @functools.cached_property
    def class_weights(self) -> np.ndarray | None:
        labels = self.train.labels[self.train.indices]
        return losses.compute_class_weights(labels, self.card.num_classes) if self.recipe.class_balance else None

    @functools.cached_property
    def unmasked_fraction(self) -> float:
        """The fraction of the training labels that are not masked, by which the step divides its loss."""
        return float((self.train.labels[self.train.indices] >= 0).mean()) or 1

    @functools.cached_property
    def validation_fingerprint(self) -> str | None:
        validation = self.validation
        return f"{len(validation)} images (fingerprint {validation.compute_fingerprint()[:8]})" if validation else None

    def get_settings(self) -> dict[str, Any]:
        """Returns the settings that the model card stores under `run.settings`."""
        optional_names = ("num_folds", "fold_index", "target_sensitivity", "target_specificity", "positive_class")
        return {
            "dataset": f"{self.train.records.first_split.name} {self.options.dataset_split_name}",
            "fingerprint": self.train.records.fingerprint,
            "examples": len(self.train),
            "global_batch": self.global_batch,
            "total_steps": self.total_steps,
            "seed": self.options.seed,
            "trainable_scopes": self.options.trainable_scopes,
            "precision": self.compute.dtype.name,
            "recipe": dataclasses.asdict(self.recipe),
            "augmentation": dataclasses.asdict(self.augmentation),
            "validation": self.validation_fingerprint,
            "sync_batch_norm": self.options.sync_batch_norm,
            "split_version": 1 if self.train.records.source.version_1 else 2,
            **{name: value for name in optional_names if (value := getattr(self.options, name)) is not None},
            **self.origin,
        }


def select_recipe_name(options: TrainOptions, source: LoadedCheckpoint | None, resumed_card: ModelCard | None) -> str:
    """Returns --recipe, else the resumed run's, else `slim` for a command that slim could run, else the default."""
    if options.recipe:
        return options.recipe
    if resumed_card:
        return _get_recipe_name(resumed_card)
    has_slim_weights = source is None or (source.is_tf_checkpoint and _get_recipe_name(source.card) == "slim")
    has_slim_flags = options.has_only_slim_flags and recipes.is_slim_schedule(options.overrides)
    is_tfds = (options.dataset_name or "").startswith(catalog.TFDS_PREFIX)
    if has_slim_weights and has_slim_flags and not is_tfds and example_selection.is_record_directory(options):
        return "slim"
    return "finetune" if source else "fast"


def _get_recipe_name(card: ModelCard) -> str:
    return card.run["settings"]["recipe"]["name"] if card.run else "slim"


def create_plan(
    options: TrainOptions, cluster: Cluster, source: LoadedCheckpoint | None, restored: RestoredCheckpoint | None
) -> TrainingPlan:
    """Returns the plan. `source` is --checkpoint_path's weights, and `restored` is --train_dir's checkpoint.

    Raises:
        UserError: If the data is unreadable, or the options conflict with each other or with the data.
    """
    source_card, resumed_card = source.card if source else None, restored.card if restored else None
    records = example_selection.open_records(options, resumed_card)
    if records.is_cached:
        _ = records.pixels
    name = select_recipe_name(options, source, resumed_card)
    if not options.recipe:
        options = dataclasses.replace(options, overrides=recipes.add_optimizer_rate(name, options.overrides))
    card, augmentation = _create_card(options, records, name, resumed_card or source_card, resumed_card is not None)
    trained_on = _get_earlier_training_set(options, records, source, restored)
    if options.num_folds and source:
        example_selection.check_folds_are_untrained(records, trained_on, source.source)
    train, validation = example_selection.select_examples(options, records, card, name, trained_on)
    calibration.check_target(options, card, validation)
    calibration.check_later_folds(options, records, card, name, trained_on)
    if options.num_folds and validation and validation.records is records:  # or eval would score it as out of fold
        trained_on = trained_on.union(validation.get_identities())
    batches_per_step = cluster.replica_count * options.accumulation_steps
    is_small, is_densenet = max(card.transform.shape) <= SMALL_SIDE, isinstance(card.spec, DenseNetSpec)
    context = recipes.RecipeContext(
        records.first_split.name, len(train), is_small, batches_per_step, options.max_number_of_steps, is_densenet
    )
    recipe = recipes.resolve_recipe(name, context, options.overrides)
    if resumed_card and resumed_card.run and _get_recipe_name(resumed_card) == name:
        recipe = recipes.restore_constants(recipe, resumed_card.run["settings"]["recipe"])
    if not is_densenet:
        _reject_densenet_options(options, recipe, card.spec.name)
    if card.multi_label and "label_smoothing" not in options.overrides:  # smoothing would outweigh a rare label
        recipe = dataclasses.replace(recipe, label_smoothing=0)
    total_steps, steps_per_epoch = context.get_total_steps(recipe), context.get_steps_per_epoch(recipe)
    if total_steps is None and recipe.learning_rate_decay_type in ("linear", "steps"):
        raise UserError(f"{recipe.learning_rate_decay_type} decay needs --num_epochs or --max_number_of_steps")
    if options.early_stopping_patience and validation is None:
        raise UserError("--early_stopping_patience needs validation data; set --validation_fraction")
    epochs = (total_steps or 0) / steps_per_epoch
    augmentation = preprocessing_config.adjust_augmentation(augmentation, recipe, records, epochs)
    variables = describe_variables(card, options.seed, recipe.weight_decay)
    frozen_names = scopes.select_frozen_variables(list(variables.shapes), options.trainable_scopes)
    workload = Workload.from_network(variables.shapes, variables.outputs, recipe.batch_size, is_training=True)
    jit_compile = backend_selection.should_compile(options, cluster, workload, total_steps)
    stages = schedules.list_resizing_stages(total_steps, card.transform.size, card.spec)
    if recipe.progressive_resizing and "progressive_resizing" not in options.overrides:
        if resumed_card and resumed_card.run:  # whose hardware decided
            is_resized = resumed_card.run["settings"]["recipe"]["progressive_resizing"]
        else:
            is_resized = not cluster.on_gpu or backend_selection.is_resizing_faster(workload, jit_compile, stages, card)
        recipe = dataclasses.replace(recipe, progressive_resizing=is_resized)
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
        trained_on.union(train.get_identities()),
        _get_origin(options, source, resumed_card),
        InitialWeights(source.pinned_path, source.compute_digest(), source.revision) if source else None,
    )


def _get_earlier_training_set(
    options: TrainOptions, records: JoinedSplits, source: LoadedCheckpoint | None, restored: RestoredCheckpoint | None
) -> IdentitySet:
    if restored and not restored.card.run:  # slim trains on the whole split
        return IdentitySet.from_hashes(records.content_hashes, records.group_hashes)
    if restored:
        return example_selection.read_earlier_training_set(options, restored.prefix, restored.card)
    return example_selection.read_earlier_training_set(options, source.source, source.card) if source else IdentitySet()


def _get_origin(
    options: TrainOptions, source: LoadedCheckpoint | None, resumed_card: ModelCard | None
) -> dict[str, Any]:
    if resumed_card is None:
        pinned = {"pinned_initial_weights": options.describe_initial_weights(source.pinned_path)} if source else {}
        return {"initial_weights": options.describe_initial_weights(), **pinned}
    settings = resumed_card.run["settings"] if resumed_card.run else {}
    return {key: settings[key] for key in settings.keys() & {"initial_weights", "pinned_initial_weights"}}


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


def _create_card(
    options: TrainOptions, records: JoinedSplits, recipe: str, source_card: ModelCard | None, resuming: bool
) -> tuple[ModelCard, Augmentation]:
    data = records.first_split
    is_small = recipe != "slim" and max(to_shape(options.train_image_size or records.image_size or 224)) <= SMALL_SIDE
    default = ("densenet_bc_100_12" if recipe == "paper" else SMALL_MODEL) if is_small else "densenet121"
    is_inherited = source_card and options.model_name in (None, source_card.spec.name)
    spec = source_card.spec if source_card and is_inherited else loading.resolve_spec(options.model_name or default)
    if source_card and source_card.spec.name == spec.name:
        spec = source_card.spec
    transform, augmentation = preprocessing_config.select_preprocessing(
        options, records, recipe, spec, source_card, resuming
    )
    loading.check_image_size(spec, transform.size)
    if not 0 <= options.labels_offset < data.num_classes or options.labels_offset and data.multi_label:
        raise UserError(f"--labels_offset={options.labels_offset} is invalid for the data's {data.num_classes} classes")
    names = tuple(data.class_names[options.labels_offset :])
    if source_card and source_card.multi_label == data.multi_label and names[0] == class_mapping.BACKGROUND:
        # Slim's 1001 ImageNet classes lose their unused background class on weights with 1000.
        class_ids = class_mapping.map_class_ids(source_card.class_names, names).tolist()
        if not data.multi_label and data.labels.min() > 0 and class_ids == list(range(-1, source_card.num_classes)):
            names = names[1:]
    if len(names) < 2 and not data.multi_label:
        raise UserError(f"the data has one class, {names[0]!r}; a classifier needs at least two")
    is_per_image = data.is_scaled_per_image or options.source.intensity_range == PER_IMAGE
    inherited_range = source_card.intensity_range if source_card and not is_per_image else None
    intensity_range = data.intensity_range or inherited_range
    return ModelCard(spec, transform, names, data.multi_label, intensity_range=intensity_range), augmentation
