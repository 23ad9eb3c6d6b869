"""Images for the calibration and verification of an export."""

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data import factory
from densenet_slim.data.dataset import Dataset
from densenet_slim.evaluation.examples import decode_images
from densenet_slim.export.options import ExportOptions
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_MIN_CHECK_IMAGES = 10
_CALIBRATION_PIXELS = 100 * 224**2  # calibration holds a block's feature maps of all its images in memory


def load_float_samples(options: ExportOptions, card: ModelCard, count: int) -> tuple[np.ndarray, str]:
    """Returns up to `count` uint8 images and their split's name. Without a data set, the images are synthetic."""
    transform = card.transform
    if options.dataset_dir and tf.io.gfile.exists(files.make_absolute(options.dataset_dir)):
        dataset = _open_splits(options, card)[0]
        return decode_images(dataset, _shuffle_indices(dataset)[:count], transform), dataset.split
    random = np.random.default_rng(0)
    coarse = random.uniform(0, 255, (count, 5, 5, transform.channels))
    smooth = tf.image.resize(coarse, transform.shape, "bicubic").numpy()
    return np.clip(smooth + random.normal(0, 8, smooth.shape), 0, 255).astype(np.uint8), "synthetic"


def load_int8_samples(options: ExportOptions, card: ModelCard) -> tuple[np.ndarray, np.ndarray, str]:
    """Returns uint8 calibration images, disjoint verification images, and the name of the latter's split.

    Raises:
        UserError: If too few images remain for verification.
    """
    transform, (first, last) = card.transform, _open_splits(options, card)
    train_indices, check_indices = _shuffle_indices(first), _shuffle_indices(last)
    count = options.calibration_images or min(max(_CALIBRATION_PIXELS // transform.pixel_count, 16), 512)
    if first is last:
        count = min(count, len(train_indices) // 2)
        check_indices = check_indices[count:]
    if len(check_indices) < _MIN_CHECK_IMAGES:
        raise UserError(f"--int8 needs {_MIN_CHECK_IMAGES} images to check on; {last.split} gives {len(check_indices)}")
    train_indices, check_indices = train_indices[:count], check_indices[: options.check_images]
    return decode_images(first, train_indices, transform), decode_images(last, check_indices, transform), last.split


def _open_splits(options: ExportOptions, card: ModelCard) -> tuple[Dataset, Dataset]:
    """Returns the training split and a held-out one, or else the same split twice."""
    reader = factory.open_reader(card.complete_settings(options))
    names = [name for name in ("train", "validation", "test") if name in reader.split_names] or reader.split_names
    datasets = list(map(reader.open_split, names[:2]))
    if len(datasets) > 1 and datasets[1].num_samples < _MIN_CHECK_IMAGES:
        del datasets[1]
    return datasets[0], datasets[-1]


def _shuffle_indices(dataset: Dataset) -> np.ndarray:
    return np.random.default_rng(0).permutation(dataset.num_samples)
