"""The checkpoint reader that needs no TensorFlow, on files that TensorFlow writes."""

import pathlib

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.checkpoints import tensor_bundle

DTYPES = [*map(np.dtype, "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split()), ml_dtypes.bfloat16]  # noqa: SIM905


def write_bundle(directory, tensors):
    prefix, values = str(directory / "model"), list(map(tf.constant, tensors.values()))
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=[*tensors], shape_and_slices=[""] * len(values), tensors=values)
    return prefix


def test_every_dtype_and_rank_is_read_from_an_index_of_several_blocks(tmp_path):
    random = np.random.default_rng(0)
    expected = {
        f"{index}/{'ü' * 500}": random.uniform(0, 99, random.integers(0, 7, index % 5)).astype(DTYPES[index % 13])
        for index in range(600)
    }
    actual = tensor_bundle.read_tensors(write_bundle(tmp_path, expected), bool)
    assert (tmp_path / "model.index").stat().st_size > 2 * 2**18  # TensorFlow's block size
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, strict=True)


@pytest.mark.parametrize("suffix", [".index", tensor_bundle.DATA_SUFFIX])
def test_a_damaged_file_never_gives_other_values(tmp_path, suffix):
    expected = {"a": [1.0, 2.0], "ab": [[3], [4]]}
    path = pathlib.Path((prefix := write_bundle(tmp_path, expected)) + suffix)
    content = path.read_bytes()
    for index, byte in enumerate(content):
        path.write_bytes(content[:index])
        with pytest.raises(ValueError):
            tensor_bundle.read_tensors(prefix, bool)
        path.write_bytes(content[:index] + bytes([byte ^ 1 << index % 8]) + content[index + 1 :])
        try:
            actual = tensor_bundle.read_tensors(prefix, bool)
        except (ValueError, IndexError):
            continue
        assert {name: value.tolist() for name, value in actual.items()} == expected  # the byte is unused
