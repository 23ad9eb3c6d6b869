"""The size of a network's input: one side, or a height and a width. Imports no TensorFlow."""

import re

from densenet_slim.utils.errors import UserError

MAX_IMAGE_SIZE = 2048

Shape = tuple[int, int]  # height, width
ImageSize = int | Shape


def to_shape(size: ImageSize) -> Shape:
    """Returns the height and width of `size`."""
    return size if isinstance(size, tuple) else (size, size)


def normalize_image_size(size: ImageSize) -> ImageSize:
    """Returns `size`, as one integer if it is square. Raises UserError if a side is outside 1..MAX_IMAGE_SIZE."""
    height, width = to_shape(size)
    if not all(1 <= side <= MAX_IMAGE_SIZE for side in (height, width)):
        raise UserError(f"the image size must be from 1 to {MAX_IMAGE_SIZE}, not {format_image_size(size)}")
    return height if height == width else (height, width)


def parse_image_size(text: str) -> ImageSize:
    """Parses a side, such as '224', or a height and a width, such as '320x256'. Raises UserError for other text."""
    if not (match := re.fullmatch(r"(-?\d+)(?:x(\d+))?", text.strip().lower())):
        raise UserError("expected a side, such as 224, or HEIGHTxWIDTH, such as 320x256")
    return normalize_image_size((int(match[1]), int(match[2] or match[1])))


def format_image_size(size: ImageSize) -> str:
    """Returns the text that `parse_image_size` reads as `size`."""
    height, width = to_shape(size)
    return str(height) if height == width else f"{height}x{width}"
