"""A run's sheet of augmented training images, which the trainer writes and eval's report shows."""

import io
import os

import numpy as np
from PIL import Image

from densenet_slim.checkpoints import storage
from densenet_slim.utils import files

FILENAME = "augmented_examples.jpg"
IMAGE_COUNT = 16
_COLUMN_COUNT = 8
_CELL_SIDE = 128
_GAP = 4
_COMMENT = b"densenet-slim: augmented training images"


def read_sheet(train_dir: str) -> bytes | None:
    """Returns the JPEG file, or None if `train_dir` has none that the trainer wrote."""
    path = os.path.join(train_dir, FILENAME)
    return content if files.exists(path) and _COMMENT in (content := files.read_bytes(path)) else None


def write_sheet(train_dir: str, images: np.ndarray) -> None:
    """Writes uint8 `images` [N, height, width, 1 or 3] as a grid, unless the user has a file of that name."""
    if files.exists(os.path.join(train_dir, FILENAME)) and not read_sheet(train_dir):
        return
    height, width = (max(1, side * _CELL_SIDE // max(images.shape[1:3])) for side in images.shape[1:3])
    columns, rows = min(len(images), _COLUMN_COUNT), -(-len(images) // _COLUMN_COUNT)
    sheet = Image.new("RGB", (columns * (width + _GAP) - _GAP, rows * (height + _GAP) - _GAP), "white")
    for index, pixels in enumerate(np.broadcast_to(images, (*images.shape[:3], 3))):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray(pixels).resize((width, height)), (column * (width + _GAP), row * (height + _GAP)))
    sheet.save(buffer := io.BytesIO(), "JPEG", quality=90, comment=_COMMENT)
    with storage.convert_write_errors(train_dir), files.write_atomically(train_dir, (), ".saving-sheet") as staging:
        files.write_bytes(os.path.join(staging, FILENAME), buffer.getvalue())
