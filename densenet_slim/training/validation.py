"""Scores the weights on each validation example once, sharded over the replicas."""

import dataclasses
import functools
import math

import numpy as np
import tensorflow as tf

from densenet_slim.inference.postprocessing import compute_probabilities
from densenet_slim.nets import functional
from densenet_slim.nets.nets_factory import TRACE_LOCK
from densenet_slim.tasks.scoring import metrics
from densenet_slim.training.config.backend_selection import compile_if
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.training.inputs.examples import Examples
from densenet_slim.training.inputs.input_pipeline import set_batch_size, skip_autograph
from densenet_slim.training.state import TrainingState
from densenet_slim.transforms.image_size import ImageSize, to_shape
from densenet_slim.transforms.resizing import resize_antialiased
from densenet_slim.utils import hardware, tf_data_options

_MAX_KEPT_LOGITS = 1 << 26  # of single-label data; above this, a sample of the images fits the temperature


@dataclasses.dataclass(frozen=True)
class ValidationScore:
    """The metrics of one validation, and the logits from which a checkpoint's temperature and thresholds are fitted."""

    scores: dict[str, float]  # validation_loss, with validation_accuracy or validation_auroc
    predictions: tuple[Examples, np.ndarray] | None = None  # the examples, or a sample of them, and their logits

    @property
    def rank(self) -> list[float]:
        """A sort key, higher being better: the accuracy or AUROC, then the negated loss."""
        primary_metric = self.scores.get("validation_accuracy", self.scores.get("validation_auroc", 0.0))
        return [primary_metric, -self.scores["validation_loss"]]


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
        labels, is_multi_label = self._examples.labels[self._examples.indices], self._plan.card.multi_label
        stride = 1 if is_multi_label else math.ceil(len(labels) * self._plan.card.num_classes / _MAX_KEPT_LOGITS)
        is_kept = np.arange(len(labels)) % stride == 0
        losses, predictions, kept_logits, start = [], [], [], 0
        for batch_logits in [self._call(batch) for batch in self._batches]:
            logits = batch_logits.numpy()[: len(labels) - start]
            if not np.isfinite(logits).all():
                return ValidationScore({"validation_loss": math.nan})
            losses.append(metrics.compute_losses(logits, labels[start : start + len(logits)]))
            predictions.append(compute_probabilities(logits, True) if is_multi_label else logits.argmax(1))
            kept_logits.append(logits[is_kept[start : start + len(logits)]])
            start += len(logits)
        scores = {"validation_loss": metrics.compute_defined_mean(np.concatenate(losses)) or 0.0}
        predicted = np.concatenate(predictions)
        if not is_multi_label:
            scores["validation_accuracy"] = float((predicted == labels).mean())
        elif (auroc := metrics.compute_mean_auroc(predicted, labels)) is not None:
            scores["validation_auroc"] = auroc
        return ValidationScore(scores, (self._examples.select_subset(is_kept), np.concatenate(kept_logits)))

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
