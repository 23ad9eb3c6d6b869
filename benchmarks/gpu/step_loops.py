"""Repeats a peer's training step, or an inference batch, and logs it as the trainer does. Takes JSON settings."""

import functools
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_STEPS_PER_ROW = 10
# One step, whose result `wait` waits for, and the peak memory in bytes.
Loop = tuple[Callable[[], Any], Callable[[Any], object], Callable[[], int]]


def _make_pixels(settings: dict[str, Any]) -> np.ndarray:
    return np.random.default_rng(0).integers(
        0, 256, (settings["batch"], settings["size"], settings["size"], 3), np.uint8
    )


def _create_torch_loop(settings: dict[str, Any]) -> Loop:
    import torch

    from benchmarks.peers.torch_models import Runner
    from benchmarks.peers.torch_speed import create_step_function

    def get_peak_bytes() -> int:
        """The allocator does not see what a replayed CUDA graph uses, only the pool that it has reserved."""
        if not torch.cuda.is_available():
            return 0
        peak = torch.cuda.memory_reserved() if settings["compiled"] else torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    if settings["task"] == "training":
        return create_step_function(settings), torch.Tensor.cpu, get_peak_bytes
    runner, pixels = Runner(settings | {"compiled": False}), torch.from_numpy(_make_pixels(settings))
    model = runner.model.eval().to(torch.bfloat16)

    @torch.compile(mode=settings["compiled"], dynamic=False)
    def compute_logits(batch: torch.Tensor) -> torch.Tensor:
        return model(((batch.permute(0, 3, 1, 2) - 120.0) / 58).to(torch.bfloat16)).float()

    on_device = pixels.to(runner.device)
    return torch.no_grad()(lambda: compute_logits(on_device)), torch.Tensor.cpu, get_peak_bytes


def _get_tensorflow_peak_bytes() -> int:
    from densenet_slim.utils import gpu

    return gpu.get_peak_memory()


def _create_keras_loop(settings: dict[str, Any]) -> Loop:
    """Calls the compiled step on a batch that is on the device, which spares Keras the overhead of `fit`."""
    import tensorflow as tf

    from benchmarks.peers.keras_speed import build_model

    model = build_model(settings)
    batch = tf.identity(np.float32(_make_pixels(settings) / 128 - 1)), tf.identity(np.arange(settings["batch"]) % 10)
    model.optimizer.build(model.trainable_variables)
    run_step = tf.function(model.train_step, jit_compile=True)
    return lambda: run_step(batch)["loss"], float, _get_tensorflow_peak_bytes


def _create_inference_loop(settings: dict[str, Any]) -> Loop:
    from densenet_slim.cli import startup

    startup.import_tensorflow()
    import tensorflow as tf

    from densenet_slim.checkpoints import loading
    from densenet_slim.inference.gpu_executor import GpuExecutor

    executor = GpuExecutor(loading.load_checkpoint(settings["weights"]), tf.bfloat16, settings["backend"])
    run_batch = functools.partial(executor.run_batch, "Logits", tf.identity(_make_pixels(settings)))
    return run_batch, np.asarray, _get_tensorflow_peak_bytes


def main(settings: dict[str, Any]) -> None:
    create_loop = {"torch": _create_torch_loop, "keras": _create_keras_loop, "ours": _create_inference_loop}
    run_step, wait, get_peak_bytes = create_loop[settings["framework"]](settings)
    with open(settings["metrics_path"], "w", buffering=1) as file:
        for step in itertools.count(1):
            result = run_step()
            if step % _STEPS_PER_ROW == 0:
                wait(result)
                print(f"global step {step}", flush=True)
                print(json.dumps({"peak_memory_mb": get_peak_bytes() >> 20}), file=file)
            if step == _STEPS_PER_ROW and settings["framework"] == "torch":
                sys.modules["torch"].cuda.empty_cache()  # releases what autotuning reserved


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
