"""The training input pipeline.

A batch depends only on the seed and the step index. A run therefore resumes without reading earlier batches, and any
number of replicas shard the same global batch.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from densenet_slim.training.inputs.examples import Examples
from densenet_slim.transforms import augmentation, batch_augmentation, cropping
from densenet_slim.transforms.augmentation import Augmentation
from densenet_slim.transforms.rand_augment import apply_rand_augment, rotate_image
from densenet_slim.transforms.resizing import round_to_uint8
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import hardware, tf_data_options
from densenet_slim.utils.image_size import ImageSize, to_shape

Batch = dict[str, Any]  # indices, labels, uint8 images, and the random values that augment them
_SHUFFLE_STREAM, _AUGMENTATION_STREAM = 0, 1
_MAX_RESIDENT_BYTES = 1 << 30
# For functions that tf.data traces. They branch on no tensor, and AutoGraph takes seconds to convert them.
skip_autograph = tf.autograph.experimental.do_not_convert


@dataclasses.dataclass(frozen=True, eq=False)
class InputPipeline:
    """Batches for one image `size`. `create_dataset` runs on the host, and `augment_batch` inside the step."""

    examples: Examples
    transform: Transform
    augmentation: Augmentation
    size: ImageSize
    global_batch: int
    seed: int
    is_compiled: bool = False  # whether the step is one XLA program, which runs on a GPU where there is one
    allows_resident_images: bool = False  # whether the step can gather its images from `copy_images_to_devices`

    @property
    def _is_resident(self) -> bool:
        """Whether all the images are kept on each device, so that a batch holds only their indices."""
        records = self.examples.records
        fits = (
            records.is_cached and records.example_count * math.prod(records.image_size or ()) * 3 <= _MAX_RESIDENT_BYTES
        )
        return self.allows_resident_images and fits and not self.augmentation.needs_host

    @property
    def resident_spec(self) -> tf.TensorSpec | None:
        """Describes one replica's result of `copy_images_to_devices`, without waiting for the images' decoding."""
        records = self.examples.records
        shape = [records.example_count, *(records.image_size or ()), self.transform.channels]
        return tf.TensorSpec(shape, tf.uint8) if self._is_resident else None

    def copy_images_to_devices(self, strategy: tf.distribute.Strategy) -> Any:
        """Returns each replica's copy of all the images, or None if batches bring their own."""
        return strategy.run(tf.identity, (self._get_cached_pixels(),)) if self._is_resident else None

    def _get_cached_pixels(self) -> tf.Tensor:
        with tf.device("CPU:0"):
            return self.transform.convert_channels(self.examples.records.pixels.result())

    @property
    def _crops_in_step(self) -> bool:
        is_padded = bool(self.augmentation.shift) or self.transform.geometry == "crop_or_pad"
        return is_padded or self.examples.records.is_cached

    def create_dataset(self, first_step: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Returns an endless data set from `first_step` on, with one batch for each local replica in each step."""
        selections, records = self._select_examples(first_step, context), self.examples.records
        if self._is_resident:
            batches = selections
        elif records.is_cached:
            pixels = self._get_cached_pixels()
            batches = selections.map(lambda selection: selection | {"images": tf.gather(pixels, selection["indices"])})
            images = batches.unbatch()
        else:
            encoded = records.read_encoded(selections.map(lambda selection: selection["indices"]).unbatch())
            images = tf.data.Dataset.zip(selections.unbatch(), encoded).map(self._decode, hardware.get_cpu_count())
        if self.augmentation.needs_host:
            images = images.map(self._augment_image, hardware.get_cpu_count())
        if self.augmentation.needs_host or not records.is_cached:
            batches = images.batch(context.get_per_replica_batch_size(self.global_batch), drop_remainder=True)
        prefetch_count = (8 if self.is_compiled else 2) * context.num_replicas_in_sync // context.num_input_pipelines
        return batches.prefetch(prefetch_count).with_options(tf_data_options.make_private_threadpool_options())

    def _select_examples(self, first_step: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Returns batches without images: this worker's shards of the indices, labels and random values."""
        indices, labels = tf.constant(self.examples.indices, tf.int64), tf.constant(self.examples.labels)
        first_epoch, offset = divmod(first_step * self.global_batch, len(self.examples))

        @skip_autograph
        def shuffle_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
            order = tf.random.experimental.stateless_shuffle(indices, self._make_seed(_SHUFFLE_STREAM, epoch))
            order = order[tf.cast(epoch == first_epoch, tf.int32) * offset :]
            return tf.data.Dataset.from_tensor_slices((order, (order + epoch) % 2))

        @skip_autograph
        def select_batch(step: tf.Tensor, examples: tuple[tf.Tensor, tf.Tensor]) -> Batch:
            seed = self._make_seed(_AUGMENTATION_STREAM, step)
            random_values = augmentation.sample_random_values(self.global_batch, seed)
            random_values["flip"] = tf.cast(examples[1], tf.float32)[:, None]  # each image is flipped every other epoch
            # TensorFlow keeps int32 on the host.
            batch_labels = tf.cast(tf.gather(labels, examples[0]), tf.float32 if labels.dtype.is_floating else tf.int64)
            global_batch = {"indices": examples[0], "labels": batch_labels, "random_values": random_values}
            return tf.nest.map_structure(select_shard, global_batch)

        def select_shard(global_batch: tf.Tensor) -> tf.Tensor:
            size = context.get_per_replica_batch_size(self.global_batch)
            shards = tf.reshape(global_batch, [context.num_input_pipelines, -1, size, *global_batch.shape[1:]])
            return shards[context.input_pipeline_id]

        order = tf.data.Dataset.counter(first_epoch).flat_map(shuffle_epoch)
        return order.batch(self.global_batch, drop_remainder=True).enumerate(first_step).map(select_batch).unbatch()

    def _make_seed(self, stream: int, count: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.constant(2 * self.seed + stream, tf.int64), count])

    @skip_autograph
    def _decode(self, selection: Batch, encoded: tf.Tensor) -> Batch:
        if self._crops_in_step:
            return selection | {"images": self.transform.decode(encoded)}
        shape = to_shape(self.size)
        image = cropping.decode_crop(encoded, selection["random_values"], self.augmentation, self.transform, shape)
        return selection | {"images": image}

    @skip_autograph
    def _augment_image(self, example: Batch) -> Batch:
        image, random_values = example["images"], example["random_values"]
        if degrees := self.augmentation.rotation_degrees:
            radians = (2 * random_values["rotation"][0] - 1) * math.radians(degrees)
            rotated = round_to_uint8(rotate_image(tf.cast(image, tf.float32), radians, "REFLECT"))
            image = tf.ensure_shape(rotated, image.shape)
        if self.augmentation.rand_augment:
            image = apply_rand_augment(image, random_values["policy"], self.augmentation.rand_augment)
        return example | {"images": image}

    def preview_batch(self, batch: Batch, count: int) -> np.ndarray:
        """Returns the first `count` images of one replica's `batch` as the network gets them, but as uint8."""
        with tf.device("CPU:0"):
            batch = tf.nest.map_structure(lambda x: x[:count], batch)
            if self._is_resident:
                pixels = tf.gather(self.examples.records.pixels.result(), batch["indices"])
                batch["images"] = self.transform.convert_channels(pixels)
            images, transform = self.augment_batch(batch)[0].numpy(), self.transform
        mean, std = ((128,), (64,)) if transform.per_image else (transform.mean, transform.std)
        return np.clip(np.round(images * std + mean), 0, 255).astype(np.uint8)

    def augment_batch(self, batch: Batch, dtype: tf.DType = tf.float32) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns normalized images [N, H, W, C], and the partners' mixup or CutMix fractions or None."""
        pixels, random_values = batch["images"], batch["random_values"]
        if self._crops_in_step:
            shape = to_shape(self.size)
            pixels = cropping.crop_batch(pixels, random_values, self.augmentation, self.transform, shape)
        pixels = batch_augmentation.flip_images(pixels, random_values, self.augmentation)
        pixels = batch_augmentation.jitter_color(tf.cast(pixels, tf.float32), random_values, self.augmentation)
        images = batch_augmentation.erase_squares(self.transform.normalize(pixels), random_values, self.augmentation)
        images, partner_fraction = batch_augmentation.mix_images(images, random_values, self.augmentation)
        return tf.cast(images, dtype), partner_fraction


def set_batch_size(batch: Any, size: int) -> Any:
    """Sets the static batch dimension of every tensor in `batch` to `size`."""
    return tf.nest.map_structure(lambda x: tf.ensure_shape(x, [size, *x.shape[1:]]), batch)
