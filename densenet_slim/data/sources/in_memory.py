"""Writes a table or arrays that a caller has in memory into the cache, where they are read like any source."""

import io
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from densenet_slim.data.images import decoding
from densenet_slim.utils import files, text
from densenet_slim.utils.cache import Cache
from densenet_slim.utils.errors import UserError

_CACHE = Cache("inputs", max_bytes=8 << 30)
_FORMS = "a path, rows as dictionaries, a DataFrame, a dictionary of columns or arrays, or a pair (images, labels)"


def store_source(source: Any) -> str:
    """Returns the path of a CSV or an .npz file with the content of `source`. Equal content has one path.

    A table's cell can be an image: an array, a PIL image or encoded bytes.

    Raises:
        UserError: If `source` has none of the forms that the message lists.
    """
    if isinstance(source, tuple) and len(source) == 2 and not isinstance(source[0], Mapping):
        images, labels = source[0], np.asarray(source[1])
        columns = {"label": labels} if labels.ndim == 1 else {str(index): x for index, x in enumerate(labels.T)}
        is_array = isinstance(images, np.ndarray) and images.ndim > 2
        source = {"images": images, "labels": labels} if is_array else {"path": images, **columns}
    values = source.values() if isinstance(source, Mapping) else ()
    image_array_count = sum(isinstance(x, np.ndarray) and x.ndim > 2 for x in values)
    if image_array_count > 1 or (image_array_count and len(values) <= 2):  # Only a table has groups and split names.
        arrays: dict[str, Any] = {key: np.asarray(x) for key, x in source.items()}
        arrays = {key: x.astype(str) if x.dtype == object else x for key, x in arrays.items()}
        np.savez(buffer := io.BytesIO(), **arrays)
        return _store_file(buffer.getvalue(), "arrays.npz")
    try:
        if isinstance(source, Mapping):
            source = [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
        rows = [dict(row) for row in (source.to_dict("records") if hasattr(source, "columns") else source)]
    except (TypeError, ValueError) as error:
        raise UserError(f"the data must be {_FORMS}, not this {type(source).__name__} ({error})") from None
    if not (names := list(dict.fromkeys(name for row in rows for name in row))):
        raise UserError("the table has no rows")
    text.write_csv(
        table := io.StringIO(), [map(str, names), *([_format_cell(row.get(name)) for name in names] for row in rows)]
    )
    return _store_file(table.getvalue().encode(), "table.csv")


def _format_cell(value: Any) -> str:
    if isinstance(value, Image.Image):
        decoded = decoding.decode_image(value)
        value = decoded.convert_to_uint8(None) if decoded.samples is None else decoded.samples
    if isinstance(value, np.ndarray) and value.ndim in (2, 3):
        suffix, content = decoding.encode_array(np.atleast_3d(value))
        return _store_file(content, f"image{suffix}")
    if isinstance(value, bytes):
        return _store_file(value, "image.png")  # Decoding detects the format from the content.
    if isinstance(value, list | tuple | set | np.ndarray):
        return json.dumps(sorted(map(str, value)), ensure_ascii=False)
    is_missing = value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))
    return "" if is_missing else str(value)


def _store_file(content: bytes, name: str) -> str:
    directory = _CACHE.directory / files.compute_digest([content])
    if not (directory / name).exists():
        _CACHE.directory.mkdir(0o700, parents=True, exist_ok=True)
        if not name.startswith("image"):
            _CACHE.evict_entries(len(content))
        with files.write_atomically(os.fspath(directory)) as staging:
            files.write_bytes(os.path.join(staging, name), content)
    return os.fspath(directory / name)
