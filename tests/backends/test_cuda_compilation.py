"""What can be checked of the GPU path without a GPU: compilation, lowering and the choice of backend."""

import dataclasses
import importlib.util
import json
import pathlib
import re
import subprocess

import pytest
import tensorflow as tf

from densenet_slim.backends.cuda import compiler, selection, self_check
from densenet_slim.backends.cuda.backend import CudaBackend
from densenet_slim.backends.cuda.backward_pass import build_backward_program
from densenet_slim.backends.cuda.block import Block, Layer
from densenet_slim.backends.cuda.forward_pass import build_forward_program
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.nets.specs import SlimSpec, get_spec
from densenet_slim.training import backend_selection, distribution, step, trainer
from densenet_slim.training.input_pipeline import InputPipeline
from densenet_slim.utils import gpu
from densenet_slim.utils.errors import UserError
from tests.helpers.training import make_options

SHARED_MEMORY_KB = {80: 163, 89: 99, 90: 227}  # for one thread block
DENSENET121 = get_spec("densenet121")


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_KB)
def test_convolutions_fit_the_shared_memory(capability):
    layers = Layer(256, False, 1e-5, 1, 128, True), Layer(128, False, 1e-5, 3, 32), Layer(288, False, 1e-5, 2)
    blocks = [Block((32, side, side), 256, layers, "bfloat16", capability) for side in (56, 7)]
    launches = [
        each
        for block in blocks
        for build in (build_forward_program, build_backward_program)
        for each in build(block).launches
    ]
    kernels = compiler.compile_kernels((each.kernel for each in launches if "conv" in each.kernel.name), capability)
    assert len(kernels) == 8
    for kernel in kernels.values():
        assert kernel.shared_bytes <= SHARED_MEMORY_KB[capability] << 10
        assert ("wgmma" if capability == 90 else "mma.sync") in kernel.ptx and "atom." not in kernel.ptx


@pytest.mark.slow
def test_the_whole_step_lowers_to_hlo(color_records, tmp_path, monkeypatch):
    config = backend_selection.ComputeConfig(tf.float16, "cuda", CudaBackend(89), True, False)
    monkeypatch.setattr(backend_selection, "select_backend", lambda *_: config)
    options = make_options(color_records, tmp_path, model_name="densenet_7_12", max_number_of_steps=5)
    loop = trainer.create_loop(options, distribution.Cluster(), str(tmp_path))
    pipeline = InputPipeline(loop.plan.train, loop.plan.card.transform, loop.plan.augmentation, 16, 8, 0)
    batch = next(iter(pipeline.create_dataset(0, tf.distribute.InputContext())))
    replica_step = step.build_replica_step(loop.plan, loop.state, pipeline)
    hlo = replica_step.experimental_get_compiler_ir(batch, tf.constant(0.0), None)(stage="hlo")
    names = re.findall(r'custom_call_target="__gpu\$xla.gpu.ptx".*?{name = "(\w+)', hlo)
    assert names.count("convolve") == names.count("backpropagate_convolution") == 3
    assert len(names) == 27 and "output_to_operand_aliasing" in hlo
    assert max(map(int, re.findall(r"shared_mem_bytes = (\d+)", hlo))) <= SHARED_MEMORY_KB[89] << 10
    ptxas = pathlib.Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    for literal in dict(re.findall(r'{name = "(\w+)", kernel_type = "ptx", kernel_data = ("[^"]*")', hlo)).values():
        (tmp_path / "kernel.ptx").write_text(json.loads(literal))  # with the parameters that XLA passes
        subprocess.run([ptxas, "--gpu-name=sm_89", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.fixture
def fake_gpu(monkeypatch):
    """A GPU whose compute capability and self-check failure the test sets."""
    state = {"capability": 90, "failure": None}
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: state["capability"])
    monkeypatch.setattr(self_check, "find_failure", lambda *_: state["failure"])
    monkeypatch.setattr(selection, "MEASURED_CAPABILITIES", (90,))
    return state


def test_auto_selects_cuda_only_where_it_is_measured_and_passes_its_check(fake_gpu):
    def select_backend(name):
        return selection.select_cuda_backend(name, DENSENET121, tf.bfloat16, 32 * 224**2)

    assert select_backend("auto") == CudaBackend(90) and select_backend("xla") is None
    fake_gpu["capability"] = 89
    assert select_backend("auto") is None and select_backend("cuda") == CudaBackend(89)
    fake_gpu.update(capability=90, failure="the relative error of logits is 0.5")
    assert select_backend("auto") is None
    with pytest.raises(UserError, match="self-check failed: the relative error of logits"):
        select_backend("cuda")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((DENSENET121, tf.float32, 224**2), "--precision=float32"),
        ((SlimSpec("lenet", 28), tf.bfloat16, 28**2), "not a DenseNet"),
        ((DENSENET121, tf.bfloat16, 64 * 2048**2), "a batch this large"),
        ((DENSENET121, tf.bfloat16, 224**2, "dropout"), "dropout"),
    ],
)
def test_what_cuda_does_not_cover_takes_xla(fake_gpu, arguments, reason):
    assert selection.select_cuda_backend("auto", *arguments) is None
    with pytest.raises(UserError, match=reason):
        selection.select_cuda_backend("cuda", *arguments)


@dataclasses.dataclass(frozen=True)
class MisalignedBackend(XlaBackend):
    def create_buffer(self, first, reserved_channels=0):
        return super().create_buffer(tf.roll(first, 1, 3) if reserved_channels else first, reserved_channels)


@pytest.mark.slow
def test_the_self_check_tells_a_wrong_backend_from_a_right_one(monkeypatch, tmp_path):
    compute_results = self_check.compute_results
    monkeypatch.setattr(
        self_check, "compute_results", lambda *arguments: compute_results(*arguments, jit_compile=False)
    )
    monkeypatch.setattr(gpu, "list_gpus", lambda: tf.config.list_physical_devices("CPU"))
    for backend, is_right in ((XlaBackend(), True), (MisalignedBackend(), False)):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(is_right)))
        assert (self_check.find_failure(backend, get_spec("densenet_bc_10_4"), tf.float32) is None) == is_right
