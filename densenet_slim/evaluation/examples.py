"""The labeled images to evaluate: examples from a data set's splits, with one model's transform and class ids."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from densenet_slim.data.dataset import Dataset
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import hardware

_skip_autograph = tf.autograph.experimental.do_not_convert  # converting the transform takes a second


@dataclasses.dataclass(frozen=True)
class Examples:
    """The examples at `indices`, which ascend and run through the records of all `splits`."""

    splits: Sequence[Dataset]
    transform: Transform
    labels: np.ndarray  # each example's, as the model's class ids
    names: list[str]
    indices: np.ndarray

    def iterate_batches(self, batch_size: int, thread_count: int | None = None) -> Iterator[np.ndarray]:
        """Yields uint8 batches in order, each image once, and prefetches on `thread_count` threads."""
        for split, indices in self._partition_indices(self.indices):
            pixels = _decode_dataset(_read_encoded(split, indices), self.transform, thread_count)
            with split.report_corrupt_records():
                yield from pixels.batch(batch_size).prefetch(2).as_numpy_iterator()

    def read_pixels(self, example_indices: Sequence[int]) -> np.ndarray:
        """Returns the images of the examples at `example_indices`, uint8 [N, height, width, channels]."""
        indices, order = np.unique(self.indices[list(example_indices)], return_inverse=True)
        parts = [decode_images(split, part, self.transform) for split, part in self._partition_indices(indices)]
        return np.concatenate(parts)[order] if parts else np.zeros(0, np.uint8)

    def _partition_indices(self, indices: np.ndarray) -> Iterator[tuple[Dataset, np.ndarray]]:
        for split in self.splits:
            if len(part := indices[(indices >= 0) & (indices < split.num_samples)]):
                yield split, part
            indices = indices - split.num_samples


def _read_encoded(split: Dataset, indices: np.ndarray) -> tf.data.Dataset:
    """Reads the ascending `indices`: by random access if they are sparse, and otherwise sequentially."""
    record_count = int(indices[-1]) + 1
    if 2 * len(indices) < record_count:
        return split.read_encoded(tf.data.Dataset.from_tensor_slices(indices))
    encoded = split.all_encoded().take(record_count)
    if len(indices) == record_count:
        return encoded
    is_selected = tf.data.Dataset.from_tensor_slices(np.bincount(indices).astype(bool))
    selected = tf.data.Dataset.zip(encoded, is_selected).filter(_skip_autograph(lambda _, keep: keep))
    return selected.map(_skip_autograph(lambda image, _: image))


def _decode_dataset(encoded: tf.data.Dataset, transform: Transform, thread_count: int | None = None) -> tf.data.Dataset:
    return encoded.map(_skip_autograph(transform.decode), thread_count or hardware.get_cpu_count())


def decode_images(dataset: Dataset, indices: np.ndarray, transform: Transform) -> np.ndarray:
    """Returns the images of `dataset` at `indices`, uint8 [N, height, width, channels]. N must be positive."""
    encoded = dataset.read_encoded(tf.data.Dataset.from_tensor_slices(indices))
    with dataset.report_corrupt_records():
        return _decode_dataset(encoded, transform).batch(len(indices)).get_single_element().numpy()
