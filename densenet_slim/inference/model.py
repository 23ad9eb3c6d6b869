"""The Python API for prediction: `load_model`, and the model that it returns."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data.images.decoding import read_image
from densenet_slim.data.images.intensity import IntensityRange
from densenet_slim.inference import image_files, postprocessing
from densenet_slim.inference.predictor import Predictor, open_predictor
from densenet_slim.inference.runtimes import BatchFunction
from densenet_slim.transforms.image_size import ImageSize
from densenet_slim.utils.errors import UserError

ImageInput: TypeAlias = str | os.PathLike | bytes | Image.Image | np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """The predictions for N images, in input order.

    Attributes:
        labels: The name of each image's most probable class, or of the class that a two-class threshold selects.
        class_ids: int64 [N], the id of that class.
        probabilities: float32 [N, classes]: the softmax of `logits` over the model's temperature, or their sigmoid
            for a multi-label model.
        logits: float32 [N, classes].
        present: bool [N, classes], whether each probability reaches its class's threshold. None unless multi-label.
        present_labels: The names of each image's present classes, in id order. None unless multi-label.
    """

    labels: list[str]
    class_ids: np.ndarray
    probabilities: np.ndarray
    logits: np.ndarray
    present: np.ndarray | None = None
    present_labels: list[list[str]] | None = None


class Model:
    """A loaded model. Several threads may call its methods at once."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.class_names = predictor.card.class_names

    def predict(self, images: ImageInput | Iterable[ImageInput], batch_size: int = 16) -> Predictions:
        """Classifies images of any size, with the model's own preprocessing.

        Args:
            images: One image, any iterable of images, or a uint8 array [N, height, width, channels]. An image is a
                path, encoded bytes, a PIL image, or a uint8 array [height, width] or [height, width, 1, 3 or 4].
            batch_size: The number of images per forward pass. Only a few batches are in memory at a time.

        Returns:
            One row per image. A single image gives N = 1.

        Raises:
            UserError: If an image cannot be read. The message gives its path or its index.
        """
        card, names = self._predictor.card, np.array(self.class_names, object)
        logits = self._map_images(self._predictor.compute_logits, images, batch_size)
        probabilities = postprocessing.compute_probabilities(logits, card.multi_label, card.temperature)
        class_ids = postprocessing.decide_classes(logits, card)
        present = postprocessing.apply_thresholds(probabilities, card) if card.multi_label else None
        present_labels = None if present is None else [names[row].tolist() for row in present]
        return Predictions(names[class_ids].tolist(), class_ids, probabilities, logits, present, present_labels)

    def embed(self, images: ImageInput | Iterable[ImageInput], batch_size: int = 16) -> np.ndarray:
        """Returns the classifier's input, float32 [N, channels]. The arguments are those of `predict`.

        An ensemble concatenates its members' channels.

        Raises:
            UserError: If an image cannot be read, the model is an export, or the network has no feature end point.
        """
        return self._map_images(self._predictor.compute_embeddings, images, batch_size)

    def _map_images(self, function: BatchFunction, images: object, batch_size: int) -> np.ndarray:
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, not {batch_size}")
        is_single = isinstance(images, str | bytes) or getattr(images, "ndim", None) in (2, 3)
        items = images if isinstance(images, Iterable) and not is_single else [images]
        card, outputs = self._predictor.card, []
        sources = (_copy_source(image, f"images[{index}]", card.intensity_range) for index, image in enumerate(items))
        for _, pixels, errors in image_files.read_batches(card, sources, batch_size):
            if errors:
                raise UserError(errors[0])
            outputs.append(function(pixels))
        return np.concatenate(outputs or [function(image_files.stack_images([], card.transform))])


def load_model(
    checkpoint_path: str | os.PathLike[str],
    *,
    model_name: str | None = None,
    preprocessing_name: str | None = None,
    image_size: ImageSize | None = None,
    use_grayscale: bool = False,
    moving_average_decay: float | None = None,
    precision: str = "float32",
    backend: str = "auto",
) -> Model:
    """Loads a model with its preprocessing and class names.

    Args:
        checkpoint_path: A training directory, a checkpoint prefix, a weights file, hf:OWNER/NAME, or an export.
            A cross-validation directory loads as an ensemble of its folds.
        model_name: If given, it must match the weights.
        preprocessing_name: The preprocessing of weights that have no model card.
        image_size: The input's side, or its height and width, if not the model's own.
        use_grayscale: Whether to convert images to one channel.
        moving_average_decay: None uses averaged weights where stored, 0 never does, and other values require them.
        precision: float32, bfloat16, float16, or auto for the fastest that the hardware supports.
        backend: tensorflow, xla, cpu, cuda, or auto for the one that suits the hardware.

    Raises:
        UserError: If the model cannot be read, or an argument conflicts with it.
    """
    options = LoadOptions(model_name, preprocessing_name, image_size, use_grayscale, moving_average_decay, backend)
    return Model(open_predictor(checkpoint_path, options, precision))


def _copy_source(image: Any, name: str, intensity_range: IntensityRange | None) -> image_files.Source:
    """Copies mutable images in the caller's thread, because a generator may reuse or close them once it resumes."""
    if isinstance(image, str | bytes | os.PathLike):
        return os.fspath(image)
    if isinstance(image, Image.Image):
        return read_image(image, name, intensity_range)
    pixels = np.atleast_3d(np.array(image))
    if pixels.dtype != np.uint8 or np.ndim(image) < 2 or pixels.shape[2:] not in ((1,), (3,), (4,)) or not pixels.size:
        raise UserError(
            f"{name} must be a path, bytes, a PIL image or a uint8 array [height, width] or [height, width, 1, 3 or 4]"
            f", not {type(image).__name__} with dtype {pixels.dtype} and shape {np.shape(image)}"
        )
    return read_image(Image.fromarray(pixels), name) if pixels.shape[2] == 4 else pixels
