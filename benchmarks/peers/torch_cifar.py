"""Trains on CIFAR arrays in PyTorch with one-cycle SGD, augmenting whole batches in memory.

It logs its last step, and then prints its accuracy on `split`: "test", or "validation" for held-out training images.
"""

import json
import sys
from typing import Any

import numpy as np
import torch

from benchmarks.peers.torch_models import Runner

MEAN, STD = np.array([(125.3, 123.0, 113.9), (63.0, 62.1, 66.7)], np.float32)
_VALIDATION_COUNT = 5000


def _augment_images(images: torch.Tensor, shift: int) -> torch.Tensor:
    count, side = len(images), images.shape[1]
    padded = torch.nn.functional.pad(images, (0, 0, shift, shift, shift, shift))
    rows, columns = torch.arange(side) + torch.randint(2 * shift + 1, (2, count, 1))
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    return padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def _load_splits(settings: dict[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns the normalized images and the labels to train on, and those to evaluate."""
    arrays = np.load(settings["arrays"])
    train, test = (
        (torch.from_numpy((arrays[name] - MEAN) / STD), torch.from_numpy(arrays[f"{name}_labels"]))
        for name in ("train", "test")
    )
    if settings["split"] == "test":
        return [train, test]
    return [(train[0][part], train[1][part]) for part in (slice(-_VALIDATION_COUNT), slice(-_VALIDATION_COUNT, None))]


def main(settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    (images, labels), (eval_images, eval_labels) = _load_splits(settings)
    runner, batch, rate = Runner(settings), settings["batch"], settings["learning_rate"]
    steps_per_epoch = len(images) // batch
    step_count = int(steps_per_epoch * settings["epochs"])
    optimizer = torch.optim.SGD(runner.model.parameters(), rate, 0.9, weight_decay=1e-4, nesterov=True, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, step_count, pct_start=0.2, anneal_strategy="linear", cycle_momentum=False
    )
    for step in range(step_count):
        if step % steps_per_epoch == 0:
            order = torch.randperm(len(images))[: steps_per_epoch * batch].view(steps_per_epoch, batch)
        indices = order[step % steps_per_epoch]
        augmented_images = _augment_images(images[indices], settings["shift"])
        runner.run_step(optimizer, augmented_images, labels[indices], label_smoothing=0.1)
        schedule.step()
    print(f"global step {step_count}", flush=True)
    batches = zip(eval_images.permute(0, 3, 1, 2).split(100), eval_labels.split(100), strict=True)
    print("accuracy", runner.compute_accuracy(batches))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
