"""Reads the checkpoints that `storage.write_checkpoint` writes, without TensorFlow, and verifies their checksums.

PREFIX.index is an uncompressed LevelDB table from each tensor's name to a BundleEntryProto, which locates the tensor's
little-endian bytes in the data file.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from densenet_slim.utils import checksums, dtypes, files

DATA_SUFFIX = ".data-00000-of-00001"
_FOOTER_BYTES, _TABLE_MAGIC = 48, (0xDB4775248B80FB57).to_bytes(8, "little")
_DTYPE, _SHAPE, _OFFSET, _SIZE, _CHECKSUM = 1, 2, 4, 5, 6  # the field numbers of BundleEntryProto
_DIMENSION, _DIMENSION_SIZE = 2, 1  # those of TensorShapeProto and of its Dim
_VARINT, _LENGTH_DELIMITED, _FIXED32 = 0, 2, 5  # the wire types of protocol buffers
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?", 19: "<f2"}
_DTYPES |= {14: "bfloat16", 17: "<u2", 22: "<u4", 23: "<u8"}  # by the value of TensorFlow's DataType enum


def read_tensors(prefix: str, is_selected: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Returns the numeric tensors whose names satisfy `is_selected`.

    Raises:
        ValueError, IndexError: If a file is truncated or corrupt.
        OSError: If a file cannot be read.
    """
    entries = {key.decode(): value for key, value in _read_table(files.read_bytes(prefix + ".index")) if key}
    tensors = {}
    with files.open_file(prefix + DATA_SUFFIX, "rb") as file:
        for name in filter(is_selected, entries):
            entry = dict(_parse_message(entries[name]))
            if entry.get(_DTYPE) not in _DTYPES:
                raise ValueError(f"{name} has the unsupported data type {entry.get(_DTYPE)}")
            file.seek(entry.get(_OFFSET, 0))
            data = file.read(entry.get(_SIZE, 0))
            _verify_checksum(data, entry.get(_CHECKSUM, 0), name)
            dimensions = (value for number, value in _parse_message(entry.get(_SHAPE, b"")) if number == _DIMENSION)
            shape = [dict(_parse_message(dimension)).get(_DIMENSION_SIZE, 0) for dimension in dimensions]
            tensors[name] = np.frombuffer(data, dtypes.get_dtype(_DTYPES[entry[_DTYPE]])).reshape(shape).copy()
    return tensors


def _verify_checksum(data: bytes, expected: int, name: str) -> None:
    if checksums.compute_masked_crc32c(data) != expected:
        raise ValueError(f"the checksum of {name} does not match")


def _parse_varints(data: bytes, position: int, count: int) -> list[int]:
    """Returns the `count` variable-length integers at `position`, followed by the position after them."""
    values = []
    for _ in range(count):
        value = shift = 0
        while data[position] & 0x80:
            value, shift, position = value | (data[position] & 0x7F) << shift, shift + 7, position + 1
        values.append(value | data[position] << shift)
        position += 1
    return [*values, position]


def _parse_message(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yields the number of each field of a protocol buffer, and its value as an integer or as bytes."""
    position = 0
    while position < len(data):
        tag, position = _parse_varints(data, position, 1)
        number, wire_type = divmod(tag, 8)
        value: int | bytes
        if wire_type == _FIXED32:
            value, position = int.from_bytes(data[position : position + 4], "little"), position + 4
        elif wire_type == _VARINT:
            value, position = _parse_varints(data, position, 1)
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _parse_varints(data, position, 1)
            value, position = data[start : start + length], start + length
        else:
            raise ValueError(f"the index has a field of wire type {wire_type}")
        yield number, value


def _read_table(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    if len(table) < _FOOTER_BYTES or not table.endswith(_TABLE_MAGIC):
        raise ValueError("the index is truncated, or is not a table")
    _, _, index_offset, index_size, _ = _parse_varints(table, len(table) - _FOOTER_BYTES, 4)
    for _, handle in _read_block(table, index_offset, index_size):
        offset, size, _ = _parse_varints(handle, 0, 2)
        yield from _read_block(table, offset, size)


def _read_block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's keys and values. Its compression type and its checksum follow its `size` bytes."""
    end = offset + size
    _verify_checksum(table[offset : end + 1], int.from_bytes(table[end + 1 : end + 5], "little"), "the index")
    if table[end]:
        raise ValueError("the index is compressed")
    restart_count = int.from_bytes(table[end - 4 : end], "little")
    key, position = b"", offset
    while position < end - 4 * (restart_count + 1):
        shared_length, suffix_length, value_length, start = _parse_varints(table, position, 3)
        key = key[:shared_length] + table[start : start + suffix_length]
        position = start + suffix_length + value_length
        yield key, table[start + suffix_length : position]
