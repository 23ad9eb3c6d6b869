"""The Python API for prediction: `load_model`, and the model that it returns."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from densenet_slim.data.images.decoding import read_image, wrap_array
from densenet_slim.data.images.intensity import IntensityRange
from densenet_slim.inference import grad_cam, image_files
from densenet_slim.inference.predictor import Predictor
from densenet_slim.inference.runtimes import BatchFunction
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
        values: float32 [N, targets], in the labels' units. None unless the task is regression, for which `labels`,
            `class_ids` and `probabilities` are empty.
    """

    labels: list[str]
    class_ids: np.ndarray
    probabilities: np.ndarray
    logits: np.ndarray
    present: np.ndarray | None = None
    present_labels: list[list[str]] | None = None
    values: np.ndarray | None = None


class Model:
    """A loaded model. Several threads may call its methods at once."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.class_names = predictor.card.class_names

    def predict(self, images: ImageInput | Iterable[ImageInput], batch_size: int = 16) -> Predictions:
        """Classifies images of any size, with the model's own preprocessing.

        Args:
            images: One image, any iterable of images, or an array [N, height, width, channels]. An image is a
                path, encoded bytes, a PIL image, or an array [height, width] or [height, width, 1, 3 or 4]. An array
                is uint8, or is uint16 or int16 and scaled like a 16-bit file.
            batch_size: The number of images per forward pass. Only a few batches are in memory at a time.

        Returns:
            One row per image. A single image gives N = 1.

        Raises:
            UserError: If an image cannot be read. The message gives its path or its index.
        """
        logits = self._map_images(self._predictor.compute_logits, images, batch_size)
        return Predictions(logits=logits, **self._predictor.card.task.describe_predictions(logits))

    def compute_grad_cam(
        self, images: ImageInput | Iterable[ImageInput], class_name: str | None = None, batch_size: int = 16
    ) -> np.ndarray:
        """Returns heat maps from 0 to 1, float32 [N, height, width], that cover the images after preprocessing.

        Each explains `class_name`, or else its image's first prediction. The other arguments are those of `predict`.

        Raises:
            UserError: If an image cannot be read, the class is unknown, or the model is not a DenseNet's checkpoint.
        """
        predictor, shape = self._predictor, self._predictor.card.transform.shape
        grad_cam.check_available(predictor)

        def compute_maps(pixels: np.ndarray) -> np.ndarray:
            assert predictor.compute_features
            if class_name is None:
                logits, features = predictor.compute_outputs(pixels)
            else:  # only the number of rows of `logits` is read
                logits, features = pixels, predictor.compute_features(pixels)
            classes = [class_ids[:1] for class_ids in grad_cam.select_classes(predictor, logits, class_name)]
            maps = [
                grad_cam.resize_map(each[0], shape) for each in grad_cam.compute_heat_maps(predictor, features, classes)
            ]
            return np.array(maps, np.float32).reshape(-1, *shape)

        return self._map_images(compute_maps, images, batch_size)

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
        for _, pixels, errors in image_files.read_batches(card, sources, batch_size, self._predictor.resample):
            if errors:
                raise UserError(errors[0])
            outputs.append(function(pixels))
        return np.concatenate(outputs or [function(image_files.stack_images([], card.transform))])


def _copy_source(image: Any, name: str, intensity_range: IntensityRange | None) -> image_files.Source:
    """Copies mutable images in the caller's thread, because a generator may reuse or close them once it resumes."""
    if isinstance(image, str | bytes | os.PathLike):
        return os.fspath(image)
    if isinstance(image, Image.Image):
        return read_image(image, name, intensity_range)
    pixels = np.atleast_3d(np.array(image))
    channels = {"uint8": (1, 3, 4), "uint16": (1, 3), "int16": (1, 3)}.get(pixels.dtype.name, ())
    if np.ndim(image) not in (2, 3) or pixels.shape[2] not in channels or not pixels.size:
        raise UserError(
            f"{name} must be a path, bytes, a PIL image, or a uint8, uint16 or int16 array [height, width] or "
            f"[height, width, channels], not {type(image).__name__} with dtype {pixels.dtype} and shape "
            f"{np.shape(image)}"
        )
    if pixels.dtype != np.uint8:
        return wrap_array(pixels).convert_to_uint8(intensity_range)
    return read_image(Image.fromarray(pixels), name) if pixels.shape[2] == 4 else pixels
