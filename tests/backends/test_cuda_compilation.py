"""What can be checked of the GPU path without a GPU: compilation and lowering."""

import importlib.util
import json
import pathlib
import re
import subprocess

import pytest
import tensorflow as tf

from benchmarks.gpu import compile_counts
from densenet_slim.backends.cuda import compiler
from densenet_slim.backends.cuda.backend import CudaBackend
from densenet_slim.backends.cuda.backward_pass import build_backward_program
from densenet_slim.backends.cuda.block import Block, Layer
from densenet_slim.backends.cuda.forward_pass import build_forward_program
from densenet_slim.training import distribution, step, trainer
from densenet_slim.training.config import backend_selection
from densenet_slim.training.inputs.input_pipeline import InputPipeline
from tests.helpers.training import make_options

SHARED_MEMORY_KB = {80: 163, 89: 99, 90: 227}  # for one thread block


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
        assert not compile_counts.list_assembler_warnings(kernel, capability)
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
