"""Opens the model of an audit, and computes each image's embedding and thumbnail in one pass over the data."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from densenet_slim.audit.alignment import THUMBNAIL_SIZE
from densenet_slim.audit.analysis import ImageArrays
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.data.dataset import Dataset
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms.transform import Transform, decode_image
from densenet_slim.utils import hardware, progress
from densenet_slim.utils.errors import UserError

_SMALL_IMAGE_INPUT_SIZE = 160
_SIZE_SAMPLE_COUNT = 100
_THUMBNAIL_TRANSFORM = Transform(THUMBNAIL_SIZE, 1, "stretch", 1.0)


def adapt_transform(checkpoint: LoadedCheckpoint, splits: Sequence[Dataset], keep_size: bool) -> LoadedCheckpoint:
    """Returns `checkpoint` with a transform that crops nothing.

    Unless `keep_size`, a DenseNet's input is at most 160 pixels if the images are no larger.
    """
    card, size = checkpoint.card, checkpoint.card.transform.shape
    is_reducible = not keep_size and max(size) > _SMALL_IMAGE_INPUT_SIZE and isinstance(card.spec, DenseNetSpec)
    if is_reducible and max(map(_estimate_longest_side, splits)) <= _SMALL_IMAGE_INPUT_SIZE:
        size = min(size[0], _SMALL_IMAGE_INPUT_SIZE), min(size[1], _SMALL_IMAGE_INPUT_SIZE)
    transform = dataclasses.replace(card.transform, size=size, geometry="stretch", crop_fraction=1.0, short_side=None)
    return dataclasses.replace(checkpoint, card=dataclasses.replace(card, transform=transform))


def _estimate_longest_side(split: Dataset) -> int:
    """Returns the longest side among the first images of `split`."""
    with split.report_corrupt_records():
        return max(max(decode_image(encoded).shape[:2]) for encoded in split.all_encoded().take(_SIZE_SAMPLE_COUNT))


def embed_splits(
    checkpoint: LoadedCheckpoint, splits: Sequence[Dataset], batch_size: int, precision: str, backend: str
) -> ImageArrays:
    """Returns the arrays of all images of `splits`, in order.

    Raises:
        UserError: If a record is corrupt, the model cannot run as requested, or its features are not finite.
    """
    compute_features = create_predictor(checkpoint, precision, backend).compute_features
    transform = checkpoint.card.transform
    assert compute_features, "only exports lack features"

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def decode_views(encoded: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = decode_image(encoded)
        return transform.resize_image(image), _THUMBNAIL_TRANSFORM.resize_image(image)[..., 0]

    image_count, start = sum(split.num_samples for split in splits), 0
    channel_count = compute_features(np.zeros((0, *transform.input_shape), np.uint8)).shape[-1]
    embeddings = np.empty((image_count, channel_count), np.float32)
    thumbnails = np.empty((image_count, THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
    for split in splits:
        batches = split.all_encoded().map(decode_views, hardware.get_cpu_count()).batch(batch_size).prefetch(2)
        with split.report_corrupt_records():
            iterator, title = batches.as_numpy_iterator(), f"embedding {split.split}"
            for pixels, batch_thumbnails in progress.show_progress(iterator, len(batches), title, "batch"):
                rows, start = slice(start, start + len(pixels)), start + len(pixels)
                embeddings[rows], thumbnails[rows] = pool_features(compute_features(pixels)), batch_thumbnails
                if not np.isfinite(embeddings[rows]).all():
                    raise UserError(f"the features of {checkpoint.source} are not finite with --precision={precision}")
    return ImageArrays(
        embeddings,
        thumbnails,
        splits[0].task.list_choices(np.concatenate([split.labels for split in splits])),
        np.concatenate([split.content_hashes for split in splits]),
        np.concatenate([split.group_hashes for split in splits]),
    )


def pool_features(feature_maps: np.ndarray) -> np.ndarray:
    """Averages [N, height, width, channels] to [N, channels] under a sine window, since borders see mostly padding."""
    weights = np.outer(*(np.sin(np.pi * (np.arange(size) + 0.5) / size) for size in feature_maps.shape[1:3]))
    return np.einsum("nhwc,hw->nc", feature_maps, (weights / weights.sum()).astype(np.float32))
