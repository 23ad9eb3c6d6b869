"""Fine-tunes with timm: AdamW, warm-up and cosine decay, random crops and flips, and label smoothing.

It logs its last step, and then prints its accuracy on the subset's `split`.
"""

import itertools
import json
import os
import sys
from typing import Any

import timm
import torch

from benchmarks.peers.torch_models import Runner


def _create_loader(settings: dict[str, Any], split: str, **options: Any) -> Any:
    transform = timm.data.create_transform(settings["size"], interpolation="bicubic", **options)
    dataset = timm.data.ImageDataset(os.path.join(settings["subset"], split), transform=transform)
    return torch.utils.data.DataLoader(dataset, settings["batch"], shuffle=split == "train", drop_last=split == "train")


def _group_parameters(model: torch.nn.Module, settings: dict[str, Any]) -> list[dict[str, Any]]:
    rate, head = settings["learning_rate"], list(model.get_classifier().parameters())
    backbone = list(model.features.parameters())
    return [
        {"params": [value for value in backbone if value.ndim > 1], "lr": rate, "weight_decay": 0.05},
        {"params": [value for value in backbone if value.ndim == 1], "lr": rate * settings["norm_multiplier"]},
        {"params": head, "lr": rate * settings["head_multiplier"]},
    ]


def main(settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    model = timm.create_model(settings["weights"], pretrained=True, num_classes=settings["classes"])
    runner = Runner(settings, model)
    loader = _create_loader(settings, "train", is_training=True, scale=(0.7, 1), color_jitter=None)
    step_count = round(settings["epochs"] * len(loader.dataset) / settings["batch"])
    optimizer = torch.optim.AdamW(_group_parameters(model, settings), weight_decay=0, fused=True)
    rates = [group["lr"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, step_count, pct_start=0.1, cycle_momentum=False)
    for images, labels in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), step_count):
        runner.run_step(optimizer, images, labels, label_smoothing=0.1)
        schedule.step()
    print(f"global step {step_count}", flush=True)
    print("accuracy", runner.compute_accuracy(_create_loader(settings, settings["split"], crop_pct=1)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
