"""Prepares an image file for an export that takes fixed-size pixels. Copy this module into your server.

It needs only NumPy and Pillow. `card` is the content of the export's .card.json file.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps


def read_rgb(path: str, intensity_range: Sequence[float] | None) -> Image.Image:
    """Returns an upright 8-bit RGB image, with transparency composited onto white."""
    image: Any = Image.open(path)
    if intensity_range and len(image.getbands()) > 1 and ";16" in str(image.tile):
        raise ValueError(f"{path} has 16-bit color, of which Pillow reads 8 bits; scale it to 8 bits first")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        if not intensity_range or image.getexif().get(262) == 0:
            raise ValueError(f"{path} has over 8 bits, and is inverted or the model has no intensity_range")
        low, high = intensity_range
        values = (np.nan_to_num(np.asarray(image, "float32"), posinf=0, neginf=0) - low) * (255 / (high - low))
        image = Image.fromarray(np.rint(values).clip(0, 255).astype("uint8"))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def resize_image(image: Any, shape: Sequence[int], interpolation: str) -> Image.Image:
    """Scales to `shape`, (width, height). `legacy` is TensorFlow 1's bilinear resize."""
    if interpolation != "legacy":
        kernel = Image.Resampling[interpolation.upper()]
        return image.resize((shape[0], image.height), kernel).resize(shape, kernel)  # the width first, as in training
    values = np.asarray(image, "float32")
    for size in shape:
        values = values.swapaxes(0, 1)
        positions = np.arange(size, dtype=np.float32) * np.float32(len(values) / size)
        before = values[positions.astype(int)]
        after = values[np.minimum(positions.astype(int) + 1, len(values) - 1)]
        values = before + (after - before) * (positions % 1)[:, None, None]
    return Image.fromarray((values + 0.5).astype("uint8"))


def load_pixels(path: str, card: dict[str, Any]) -> np.ndarray:
    """Returns the model's input for one file, float32 [1, height, width, channels]."""
    image, transform = read_rgb(path, card.get("intensity_range")), card["transform"]
    geometry, fraction, interpolation = transform["geometry"], transform["crop_fraction"], transform["interpolation"]
    height, width = np.broadcast_to(transform["size"], 2).tolist()
    if transform["channels"] == 1:
        gray = np.asarray(image, "float32") * np.float32(1 / 255) @ np.array([0.2989, 0.587, 0.114], "float32")
        image = Image.fromarray((gray * 255.5).astype("uint8")).convert("RGB")
    if geometry == "stretch":
        left, top = (int(side * (1 - fraction) / 2) for side in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
        image = resize_image(image, (width, height), interpolation)
    elif geometry == "resize_crop":
        min_width, min_height = (max(transform["short_side"] or int(side / fraction), side) for side in (width, height))
        shape = [max(side * min_width // image.width, side * min_height // image.height) for side in image.size]
        image = resize_image(image, shape, interpolation)
    elif geometry == "pad":
        shape = [min(side * width / image.width, side * height / image.height) for side in image.size]
        image = resize_image(image, [max(int(side + 0.5), 1) for side in shape], interpolation)
    to_offset = round if geometry == "resize_crop" and interpolation != "legacy" else int
    left, top = to_offset((image.width - width) / 2), to_offset((image.height - height) / 2)
    image = image.crop((left, top, left + width, top + height))  # pads with black
    return np.ascontiguousarray(np.asarray(image, "float32")[None, ..., : transform["channels"]])


def select_class(probabilities: np.ndarray, card: dict[str, Any]) -> int:
    """Returns the class id for one row of `predictions`, at a two-class model's threshold if it has one."""
    if card["thresholds"] and not card["multi_label"]:
        return int(probabilities[1] >= card["thresholds"][1])
    return int(np.argmax(probabilities))
