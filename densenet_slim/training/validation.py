"""Scores the weights on each validation example once, sharded over the replicas."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from densenet_slim.nets import functional
from densenet_slim.nets.nets_factory import TRACE_LOCK
from densenet_slim.tasks.scoring.statistics import Units
from densenet_slim.training.config.backend_selection import compile_if
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.training.inputs.examples import Examples
from densenet_slim.training.inputs.input_pipeline import set_batch_size, skip_autograph
from densenet_slim.training.state import TrainingState
from densenet_slim.transforms.resizing import resize_antialiased
from densenet_slim.utils import hardware, tf_data_options
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize, to_shape

_MAX_KEPT_LOGITS = 1 << 26  # above this, a sample of the images fits the temperature and the thresholds


@dataclasses.dataclass(frozen=True)
class ValidationScore:
    """The metrics of one validation, and the logits from which a checkpoint's temperature and thresholds are fitted."""

    scores: dict[str, float]  # the `validation_*` entries of metrics.jsonl
    rank: list[float]  # a sort key, higher being better: the selection metric, then the negated loss
    examples: Examples  # all, or a sample
    logits: np.ndarray
    margin: float = 0.0  # the selection metric's standard error, or 0 for a model with one decision for every image


def score_logits(plan: TrainingPlan, examples: Examples, batches: Iterable[np.ndarray]) -> ValidationScore:
    """Scores the logits of `examples`. A logit that is not finite makes the loss NaN."""
    task, labels, kept_logits = plan.card.task, examples.get_labels(), []
    is_kept = np.arange(len(labels)) % math.ceil(len(labels) * len(task.class_names) / _MAX_KEPT_LOGITS) == 0

    def keep_sample(start: int = 0) -> Iterator[np.ndarray]:
        for logits in batches:
            yield (logits := logits[: len(labels) - start])
            kept_logits.append(logits[is_kept[start : (start := start + len(logits))]])

    try:
        headline = task.collect_scores(labels, keep_sample()).estimate_metrics(Units(np.zeros(len(labels)))).headline
    except UserError:
        return ValidationScore({"validation_loss": math.nan}, [], examples, np.zeros(0))
    names = dict.fromkeys(["loss", next(iter(task.selection_metrics)), plan.selection_metric])
    values = {"loss": 0.0} | {name: each.value for name in names if (each := headline.get(name))}
    rank = [
        values.get(plan.selection_metric, 0.0) * task.selection_metrics.get(plan.selection_metric, -1),
        -values["loss"],
    ]
    scores = {f"validation_{name}": value for name, value in values.items()}
    logits, estimate = np.concatenate(kept_logits), headline.get(plan.selection_metric)
    is_constant = task.compare_decisions(logits, np.broadcast_to(logits[0], logits.shape)).all()
    margin = math.sqrt(estimate.variance) if estimate and not is_constant else 0.0
    return ValidationScore(scores, rank, examples.select_subset(is_kept), logits, margin)


class Validator:
    """Evaluates `state` on `examples`, with the EMA weights if the run keeps them.

    `image_size` is the size that the run is training at, since the moving statistics hold for that size only.
    """

    def __init__(self, plan: TrainingPlan, state: TrainingState, examples: Examples, image_size: ImageSize) -> None:
        self._plan, self._state, self._examples, self.image_size = plan, state, examples, image_size
        self._batch_size = min(plan.recipe.batch_size, math.ceil(len(examples) / plan.cluster.replica_count))
        self._predict = compile_if(plan.compute.jit_compile, self._compute_replica_logits)
        self._call = tf.function(self._gather_logits, autograph=False)

    def run(self) -> ValidationScore:
        """Returns the score of the current weights. Every worker must call it."""
        return score_logits(self._plan, self._examples, map(np.asarray, [self._call(x) for x in self._batches]))

    @functools.cached_property
    def _batches(self) -> tf.distribute.DistributedDataset:
        return self._plan.cluster.strategy.distribute_datasets_from_function(self._create_dataset)

    def _create_dataset(self, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Returns this worker's shard of each global batch. The last is padded with repeats, which `run` discards."""
        examples, transform = self._examples, self._plan.card.transform
        size = self._batch_size * context.num_replicas_in_sync
        shape = (math.ceil(len(examples) / size), context.num_input_pipelines, size // context.num_input_pipelines)
        indices = np.resize(examples.indices, shape)[:, context.input_pipeline_id].ravel()
        encoded = examples.records.read_encoded(tf.data.Dataset.from_tensor_slices(indices))
        images = encoded.map(skip_autograph(transform.decode), hardware.get_cpu_count())
        if self.image_size != transform.size:
            images = images.map(self._resize_image, hardware.get_cpu_count())
        batches = images.batch(self._batch_size, drop_remainder=True)
        if len(indices) * math.prod(to_shape(self.image_size)) * transform.channels <= 256 << 20:
            batches = batches.cache()
        return batches.prefetch(2).with_options(tf_data_options.make_private_threadpool_options())

    @skip_autograph
    def _resize_image(self, image: tf.Tensor) -> tf.Tensor:
        shape = to_shape(self.image_size)
        resized = resize_antialiased(image, tf.constant(shape), shape, bicubic=False)
        return tf.ensure_shape(resized, [*shape, image.shape[-1]])

    def _gather_logits(self, pixels: tf.Tensor) -> tf.Tensor:
        strategy = self._plan.cluster.strategy
        # Given a compiled function itself, `run` would put all CPU replicas into one program on one device.
        with TRACE_LOCK:
            return strategy.gather(strategy.run(lambda shard: self._predict(shard), (pixels,)), 0)

    def _compute_replica_logits(self, pixels: tf.Tensor) -> tf.Tensor:
        card, compute = self._plan.card, self._plan.compute
        pixels = set_batch_size(pixels, self._batch_size)
        weights = self._state.split_weights(self._state.read_groups(compute.dtype, averages=True), compute.backend)
        images = compute.compile_pixel_function(lambda x: tf.cast(card.transform.normalize(x), compute.dtype))(pixels)
        mode = functional.Mode(backend=compute.backend)
        return functional.apply(card.spec, weights, images, mode, num_classes=card.num_classes).logits
