"""Decodes and resizes images in batches. Threads read the next batches while the caller processes the current one."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data.images import decoding
from densenet_slim.inference.predictor import Predictor
from densenet_slim.transforms.array_resizing import Resampler, resample_columns, resize_array
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import progress
from densenet_slim.utils.errors import UserError

Source = str | bytes | np.ndarray  # a path, an encoded image, or uint8 [height, width, 1 or 3]
_Decoded = tuple[list[str], np.ndarray, list[str]]


class Batch(NamedTuple):
    """The readable files of one batch, and an error message for each of the others."""

    paths: list[str]
    pixels: np.ndarray  # uint8 [N, height, width, channels]
    logits: np.ndarray  # [N, classes]
    features: np.ndarray | None  # the last feature maps, if they were requested
    errors: list[str]


def predict_files(
    predictor: Predictor, paths: Iterable[str], batch_size: int, with_features: bool = False
) -> Iterator[Batch]:
    """Yields the logits of `paths` in order, `batch_size` files at a time."""
    for readable_paths, pixels, errors in read_batches(predictor.card, paths, batch_size, predictor.resample):
        logits, features = (
            predictor.compute_outputs(pixels) if with_features else (predictor.compute_logits(pixels), None)
        )
        yield Batch(readable_paths, pixels, logits, features, errors)


def read_batches(
    card: ModelCard, sources: Iterable[Source], batch_size: int, resample: Resampler = resample_columns
) -> Iterator[_Decoded]:
    """Yields, for every `batch_size` sources, the readable ones' names and resized pixels, and the others' errors."""
    transform, intensity_range = card.transform, card.intensity_range
    indexed_sources = enumerate(sources)

    def read_batch(batch: list[tuple[int, Source]]) -> _Decoded:
        names, resized_images, errors = [], [], []
        for index, source in batch:
            name = source if isinstance(source, str) else f"images[{index}]"
            try:
                image = source if isinstance(source, np.ndarray) else decoding.read_image(source, name, intensity_range)
                resized_images.append(resize_array(transform, image, resample))
                names.append(name)
            except UserError as error:
                errors.append(str(error))
        return names, stack_images(resized_images, transform), errors

    return progress.parallel_map(read_batch, iter(lambda: list(itertools.islice(indexed_sources, batch_size)), []))


def stack_images(resized_images: list[np.ndarray], transform: Transform) -> np.ndarray:
    """Returns uint8 [N, height, width, channels], also for N = 0."""
    return np.array(resized_images, np.uint8).reshape(-1, *transform.input_shape)
