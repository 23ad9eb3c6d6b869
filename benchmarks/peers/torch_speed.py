"""Trains in PyTorch on a batch that is already in memory, and logs each step until it is killed."""

import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.peers.torch_models import Runner


def create_step_function(settings: dict[str, Any]) -> Callable[[], torch.Tensor]:
    runner, batch, size = Runner(settings), settings["batch"], settings["size"]
    optimizer = torch.optim.SGD(runner.model.parameters(), 0.01, 0.9, weight_decay=1e-4, nesterov=True, fused=True)
    images = torch.randn(batch, size, size, 3, device=runner.device).permute(0, 3, 1, 2)
    images = images if settings["channels_last"] else images.contiguous()
    labels = torch.randint(settings["classes"], (batch,), device=runner.device)
    return lambda: runner.run_step(optimizer, images, labels)


def main(settings: dict[str, Any]) -> None:
    run_step = create_step_function(settings)
    for step in itertools.count(1):
        run_step().item()
        print(f"global step {step}", flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
