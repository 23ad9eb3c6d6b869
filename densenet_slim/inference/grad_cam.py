"""Grad-CAM (Selvaraju et al., 2017) at a DenseNet's last normalization.

Only a mean and a linear layer follow it, so a logit's gradient is the same at every position: the class's column
of the logits kernel. The map therefore needs no backward pass.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from densenet_slim.checkpoints import topology
from densenet_slim.inference.predictor import Predictor
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

MIN_IMAGE_SIZE = 224
_OPACITY = 0.6  # of the color at the heat map's maximum


def is_available(predictor: Predictor) -> bool:
    """Returns whether `predictor` is a DenseNet checkpoint or an ensemble of them, which Grad-CAM requires."""
    if predictor.members:
        return all(map(is_available, predictor.members))
    return predictor.checkpoint is not None and topology.is_foldable(predictor.card.spec)


def check_available(predictor: Predictor) -> None:
    """Raises UserError unless `predictor` supports Grad-CAM."""
    if not is_available(predictor):
        content = f"a checkpoint of {predictor.card.spec.name}" if predictor.compute_features else "an export"
        raise UserError(f"Grad-CAM needs the checkpoint of a DenseNet, but {predictor.source} is {content}")


def select_classes(predictor: Predictor, logits: np.ndarray, class_name: str | None) -> list[list[int]]:
    """Returns the classes to explain for each image: `class_name`, or else the predicted ones."""
    names = predictor.card.class_names
    if class_name is None:
        return predictor.card.task.list_explained_classes(logits)
    if class_name not in names:
        raise UserError(
            f"the model has no class {class_name!r}; it has {format_truncated_list(list(map(repr, names)), 10)}"
        )
    return [[names.index(class_name)]] * len(logits)


def compute_heat_maps(predictor: Predictor, features: np.ndarray, classes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Returns, for each image's last feature maps, heat maps [len(classes[i]), height, width], each scaled to 0..1.

    An ensemble's map is that of the mean of its members' calibrated logits.

    Raises:
        UserError: If `predictor` is not a DenseNet checkpoint.
    """
    check_available(predictor)
    checkpoints = [member.checkpoint for member in predictor.members or [predictor] if member.checkpoint]
    kernel = np.concatenate(
        [
            each.weights[f"{each.card.spec.name}/logits/weights"][0, 0] * each.card.task.output_affine[0]
            for each in checkpoints
        ]
    )
    maps = []
    for image_features, class_ids in zip(features, classes, strict=True):
        activations = np.maximum(np.einsum("hwf,fk->khw", image_features, kernel[:, list(class_ids)]), 0)
        maps.append(activations / np.maximum(activations.max((1, 2), keepdims=True), np.finfo(np.float32).tiny))
    return maps


def resize_map(heat_map: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(heat_map.astype(np.float32)).resize(shape[::-1], Image.Resampling.BILINEAR))


def enlarge_image(pixels: np.ndarray) -> Image.Image:
    """Converts uint8 [height, width, 1 or 3] to RGB, enlarged by an integer factor to a long side >= MIN_IMAGE_SIZE."""
    factor = -(-MIN_IMAGE_SIZE // max(pixels.shape[:2]))
    rgb = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    return rgb.resize((rgb.width * factor, rgb.height * factor), Image.Resampling.NEAREST)


def draw_overlay(pixels: np.ndarray, heat_map: np.ndarray) -> Image.Image:
    """Blends `heat_map` over `pixels`: transparent at 0, and through blue and green to red at 1."""
    from matplotlib import colormaps  # slow to import

    base = enlarge_image(pixels)
    heat_map = resize_map(heat_map, (base.height, base.width))
    colors = Image.fromarray(colormaps["turbo"](0.9 * heat_map, bytes=True)[..., :3])
    return Image.composite(colors, base, Image.fromarray((255 * _OPACITY * np.sqrt(heat_map)).astype(np.uint8)))
