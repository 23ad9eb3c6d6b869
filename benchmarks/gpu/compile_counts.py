"""Compiles the training step for an H100 without a GPU, and writes the table of counts in docs/gpu.md.

python -m benchmarks.gpu.compile_counts --jax_python=ENVIRONMENT/bin/python

That environment needs benchmarks/gpu/requirements.txt.
"""

import argparse
import dataclasses
import importlib.util
import json
import pathlib
import re
import subprocess
import tempfile

import numpy as np
import tensorflow as tf

from benchmarks import tables
from benchmarks.processes import ROOT
from densenet_slim.backends.cuda import compiler
from densenet_slim.backends.cuda.backend import CudaBackend
from densenet_slim.backends.cuda.compiler import CompiledKernel
from densenet_slim.backends.cuda.custom_call import call_program
from densenet_slim.backends.cuda.program import KernelSpec, Program
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.nets.backend import Backend
from densenet_slim.training import distribution, step, trainer
from densenet_slim.training.config.backend_selection import ComputeConfig
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.inputs.input_pipeline import InputPipeline

_CAPABILITY = 90
_NETWORKS = (("densenet121", 224, 32), ("densenet_bc_100_12", 32, 64))
_VARIANTS = (("xla", "nesterov"), ("cuda", "nesterov"), ("cuda", "muon"))
_HEADER = (
    "| Step | Backend | Optimizer | Launches | Temporary memory, MB | CPU seconds to compile |\n" + "|---" * 6 + "|"
)


def list_assembler_warnings(kernel: CompiledKernel, capability: int) -> list[str]:
    """Returns what `ptxas` reports of register spills and of serialized wgmma instructions."""
    triton = importlib.util.find_spec("triton")
    assert triton and triton.origin
    ptxas = pathlib.Path(triton.origin).parent / "backends/nvidia/bin/ptxas"
    with tempfile.TemporaryDirectory() as directory:
        pathlib.Path(directory, "kernel.ptx").write_text(kernel.ptx)
        command = [str(ptxas), "-v", f"--gpu-name=sm_{capability}{'a' * (capability == 90)}", "kernel.ptx"]
        report = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    return re.findall(r"\b[1-9]\d* bytes spill stores|wgmma\S* instructions are serialized", report)


def lower_step(model_name: str, size: int, batch_size: int, backend: Backend, optimizer: str) -> bytes:
    """Returns the HLO of the trainer's whole step in bfloat16, from augmentation to the update."""
    with tempfile.TemporaryDirectory() as directory:
        side = size if size == 32 else 140  # small images are cropped inside the step, and others as they are decoded
        images = np.random.default_rng(0).integers(0, 256, (batch_size, side, side, 3), np.uint8)
        np.savez(f"{directory}/data.npz", train_images=images, train_labels=np.arange(batch_size) % 10)
        options = TrainOptions(
            train_dir=f"{directory}/run",
            dataset_dir=f"{directory}/data.npz",
            batch_size=batch_size,
            optimizer=optimizer,
            model_name=model_name,
            train_image_size=size,
            recipe="fast",
            max_number_of_steps=5000,
        )
        loop = trainer.create_loop(options, distribution.Cluster(), options.train_dir)
        plan = dataclasses.replace(loop.plan, compute=ComputeConfig(tf.bfloat16, "gpu", backend, jit_compile=True))
        pipeline = InputPipeline(plan.train, plan.card.transform, plan.augmentation, size, batch_size, 0, True)
        batch = next(iter(pipeline.create_dataset(0, tf.distribute.InputContext())))
        function: tf.types.experimental.PolymorphicFunction = step.build_replica_step(plan, loop.state, pipeline)
        return function.experimental_get_compiler_ir(batch, tf.constant(0.0), None)(stage="hlo_serialized")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jax_python", required=True, help="an interpreter with JAX's CUDA plugin")
    jax_python, lines, specs = parser.parse_args().jax_python, [_HEADER], list[KernelSpec]()

    def record_program(program: Program, *arguments: object) -> dict[str, tf.Tensor]:
        specs.extend(launch.kernel for launch in program.launches)
        return call_program(program, *arguments)  # type: ignore[arg-type]

    for model_name, size, batch_size in _NETWORKS:
        for name, optimizer in _VARIANTS:
            backend = CudaBackend(_CAPABILITY, record_program) if name == "cuda" else XlaBackend()
            with tempfile.NamedTemporaryFile() as file:
                pathlib.Path(file.name).write_bytes(lower_step(model_name, size, batch_size, backend, optimizer))
                command = [jax_python, "-m", "benchmarks.peers.xla_gpu_compiler", file.name]
                counts = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
            cells = [f"{model_name}, batch {batch_size}", f"`{name}`", optimizer, *(f"{x:,}" for x in counts.values())]
            lines.append(f"| {' | '.join(cells)} |")
    kernels = compiler.compile_kernels(specs, _CAPABILITY)
    warnings = {spec: found for spec, each in kernels.items() if (found := list_assembler_warnings(each, _CAPABILITY))}
    lines.append(f"\n`ptxas` reports a spill or serialized `wgmma` in {len(warnings)} of the {len(kernels)} kernels.")
    page = ROOT / "docs" / "gpu.md"
    page.write_text(tables.replace_blocks(page.read_text(), {"counts": "\n".join(lines)}))
    print(*lines, *warnings.items(), sep="\n")


if __name__ == "__main__":
    main()
