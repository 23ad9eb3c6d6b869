"""The training and validation examples of a run, and their image source."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints import class_mapping
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data.dataset import Dataset
from densenet_slim.data.factory import DatasetReader
from densenet_slim.data.identity import IdentitySet
from densenet_slim.transforms import transform
from densenet_slim.utils import files, hardware, tf_data_options
from densenet_slim.utils.cache import Cache

MAX_CACHED_SIDE = 128
MAX_CACHED_BYTES = 4 << 30
MIN_STORED_IMAGES = 5000  # fewer are decoded while the training step is traced
_PIXEL_CACHE = Cache("pixels", max_bytes=2 << 30)
_DECODE_CHUNK_SIZE = 256
_BATCH_SIZE = 32


class JoinedSplits:
    """One split, or several joined by '+', with consecutive example indices."""

    def __init__(self, reader: DatasetReader, splits: str) -> None:
        self.reader, self.parts = reader, list(map(reader.open_split, splits.split("+")))
        self.first_split: Dataset = self.parts[0]
        self.example_count = sum(part.num_samples for part in self.parts)
        self.channels = max(part.channels for part in self.parts)
        sizes = {part.image_size for part in self.parts}
        self.image_size = sizes.pop() if len(sizes) == 1 else None
        self.content_hashes = np.concatenate([part.content_hashes for part in self.parts])
        self.group_hashes = np.concatenate([part.group_hashes for part in self.parts])
        self.fingerprint = files.compute_digest(part.fingerprint for part in self.parts)

    @property
    def is_cached(self) -> bool:
        """Whether the images fit MAX_CACHED_SIDE and MAX_CACHED_BYTES, and so are decoded once and kept in memory."""
        height, width = self.image_size or (MAX_CACHED_SIDE + 1, 0)
        byte_count = self.example_count * height * width * self.channels
        return max(height, width) <= MAX_CACHED_SIDE and byte_count <= MAX_CACHED_BYTES

    def get_labels(self, card: ModelCard, offset: int) -> np.ndarray:
        """Returns every example's label as the card's class ids. `offset` is --labels_offset."""
        labels = [class_mapping.align_labels(card, part, offset) for part in self.parts]
        return np.concatenate(labels)

    def read_encoded(self, indices: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the encoded image of each of `indices`, in order."""
        if len(self.parts) == 1:
            return self.first_split.read_encoded(indices)
        offsets = np.cumsum([0] + [part.num_samples for part in self.parts])

        def read_part(part: int) -> tf.data.Dataset:
            part_indices = indices.filter(lambda index: (index >= offsets[part]) & (index < offsets[part + 1]))
            return self.parts[part].read_encoded(part_indices.map(lambda index: index - offsets[part]))

        choices = indices.map(lambda index: tf.reduce_sum(tf.cast(index >= offsets[1:], tf.int64)))
        return tf.data.Dataset.choose_from_datasets(list(map(read_part, range(len(self.parts)))), choices)

    @contextlib.contextmanager
    def report_corrupt_records(self) -> Iterator[None]:
        """Applies `Dataset.report_corrupt_records` of every split to the block."""
        with contextlib.ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.report_corrupt_records())
            yield

    @functools.cached_property
    def pixels(self) -> Future[tf.Tensor]:
        """The decoded images, uint8 [example_count, height, width, channels]. First access starts a background
        thread, which reads them from the user's cache or else decodes them.
        """
        shards = [shard for part in self.parts for shard in part.data_sources]
        status, shape = files.stat_files(shards), (self.example_count, *(self.image_size or ()), self.channels)
        key = [*shards, status.tobytes(), self.fingerprint, self.channels, tf.__version__]
        is_local, fits = (status[:, 0] >= 0).all(), math.prod(shape) <= _PIXEL_CACHE.max_bytes // 2
        is_stored = is_local and fits and self.example_count >= MIN_STORED_IMAGES

        def load_pixels() -> tf.Tensor:
            with tf.device("CPU:0"):
                if is_stored and (content := _PIXEL_CACHE.read(key)):
                    return tf.constant(np.frombuffer(content, np.uint8).reshape(shape))
                decoded = self._decode_images()
            if is_stored:
                _PIXEL_CACHE.write(key, bytes(memoryview(decoded)))
            return decoded

        return ThreadPoolExecutor(1).submit(load_pixels)

    def _decode_images(self) -> tf.Tensor:
        @tf.autograph.experimental.do_not_convert
        def decode(encoded: tf.Tensor) -> tf.Tensor:
            return transform.decode_image(encoded)[:, :, : self.channels]

        @tf.autograph.experimental.do_not_convert
        def decode_chunk(encoded: tf.Tensor) -> tf.Tensor:  # scheduling one small image costs as much as decoding it
            return tf.map_fn(decode, encoded, parallel_iterations=1, fn_output_signature=tf.uint8)

        encoded = functools.reduce(tf.data.Dataset.concatenate, [part.all_encoded() for part in self.parts])
        chunks = encoded.batch(_DECODE_CHUNK_SIZE).map(decode_chunk, hardware.get_cpu_count())
        images = chunks.rebatch(self.example_count)
        images = images.with_options(tf_data_options.make_private_threadpool_options())
        return images.get_single_element()


@dataclasses.dataclass(frozen=True)
class Examples:
    """A subset of the examples in `records`."""

    records: JoinedSplits
    indices: np.ndarray  # of the selected records
    labels: np.ndarray  # of all the records, as the model's class ids

    def __len__(self) -> int:
        return len(self.indices)

    def select_subset(self, mask: np.ndarray) -> "Examples":
        """Returns the examples for which `mask`, bool [len(self)], is true."""
        return dataclasses.replace(self, indices=self.indices[mask])

    def get_labels(self) -> np.ndarray:
        return self.labels[self.indices]

    def get_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the examples' content hashes and group hashes, each uint64 [len(self)]."""
        return self.records.content_hashes[self.indices], self.records.group_hashes[self.indices]

    def get_identities(self) -> IdentitySet:
        """Returns the set of the examples' images and groups."""
        return IdentitySet.from_hashes(*self.get_hashes())

    def iterate_pixels(self, image_transform: transform.Transform) -> Iterator[np.ndarray]:
        """Yields the images in order, as uint8 batches of the transform's `input_shape`."""
        encoded = self.records.read_encoded(tf.data.Dataset.from_tensor_slices(self.indices))
        decode = tf.autograph.experimental.do_not_convert(lambda image: image_transform.decode(image))
        batches = encoded.map(decode, hardware.get_cpu_count()).batch(_BATCH_SIZE).prefetch(2)
        with self.records.report_corrupt_records():
            yield from batches.with_options(tf_data_options.make_private_threadpool_options()).as_numpy_iterator()

    def compute_fingerprint(self) -> str:
        """Returns a digest of the examples' images and labels."""
        columns = self.records.content_hashes, self.labels
        return files.compute_digest(column[self.indices].tobytes() for column in columns)
