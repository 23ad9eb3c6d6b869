import os

import pytest
import tensorflow as tf

from densenet_slim.cli import xla_cache
from densenet_slim.utils import gpu
from densenet_slim.utils.cache import Cache
from densenet_slim.utils.errors import UserError


class FakeDriver:
    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, count):
        count._obj.value = 1


def test_a_gpu_that_tensorflow_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(gpu, "_load_library", lambda name: None if "cudnn" in name else FakeDriver())
    monkeypatch.setattr(gpu, "_count_driver_gpus", gpu._count_driver_gpus.__wrapped__)
    assert gpu.list_gpus() == []  # CUDA_VISIBLE_DEVICES is empty
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(UserError, match=r"cannot load libcudnn.so.9\. .*CUDA_VISIBLE_DEVICES="):
        gpu.list_gpus()


def test_tf32_is_restored_when_the_last_context_ends():
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
    first, second = gpu.disable_tf32(), gpu.disable_tf32()
    assert is_enabled()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)  # as two threads may
    assert not is_enabled()
    second.__exit__(None, None, None)
    assert is_enabled()


def test_the_xla_cache_is_keyed_by_gpu_and_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)})
    monkeypatch.setattr(xla_cache, "_CACHE", Cache("xla", max_bytes=150))
    for age, name in enumerate(["H100", "A100"]):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {name}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        xla_cache.enable_xla_cache()
        entry = tmp_path / os.environ.pop("TF_XLA_FLAGS").split("'")[1] / "program.pb"
        entry.write_bytes(bytes(100))
        os.utime(entry, (age, age))
    assert len(list(tmp_path.rglob("*.pb"))) == 2
    xla_cache.enable_xla_cache()
    assert list(tmp_path.rglob("*.pb")) == [entry]
    entry.write_bytes(b"")  # as after a power failure, which XLA would stop at
    xla_cache.enable_xla_cache()
    assert not entry.exists()
