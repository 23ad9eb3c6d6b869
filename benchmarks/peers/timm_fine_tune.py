"""Fine-tunes with timm: AdamW, warm-up and cosine decay, random crops and flips, and label smoothing.

`arrays` is an .npz file of `train_paths`, one-hot or multi-hot `labels`, and `test_paths`. It logs its last step, and
then saves the test images' probabilities in `output_file`.
"""

import itertools
import json
import sys
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.peers.torch_models import Runner


class _Images(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, paths: np.ndarray, size: int, **options: Any) -> None:
        self._paths, self._transform = paths, timm.data.create_transform(size, interpolation="bicubic", **options)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._transform(Image.open(self._paths[index]).convert("RGB")), index


def _group_parameters(model: torch.nn.Module, settings: dict[str, Any]) -> list[dict[str, Any]]:
    rate, head = settings["learning_rate"], list(model.get_classifier().parameters())
    backbone = list(model.features.parameters())
    return [
        {"params": [value for value in backbone if value.ndim > 1], "lr": rate, "weight_decay": 0.05},
        {"params": [value for value in backbone if value.ndim == 1], "lr": rate * settings["norm_multiplier"]},
        {"params": head, "lr": rate * settings["head_multiplier"]},
    ]


def main(settings: dict[str, Any]) -> None:
    torch.manual_seed(settings["seed"])
    arrays = np.load(settings["arrays"])
    labels = torch.tensor(arrays["labels"], dtype=torch.float32)
    is_single_label = bool((labels.sum(1) == 1).all())
    model = timm.create_model(settings["weights"], pretrained=True, num_classes=labels.shape[1])
    runner = Runner(settings, model)
    images = _Images(arrays["train_paths"], settings["size"], is_training=True, scale=(0.7, 1), color_jitter=None)
    loader = torch.utils.data.DataLoader(images, settings["batch"], shuffle=True, drop_last=True)
    step_count = max(settings["min_steps"], round(settings["epochs"] * len(images) / settings["batch"]))
    optimizer = torch.optim.AdamW(_group_parameters(model, settings), weight_decay=0, fused=True)
    rates = [group["lr"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, step_count, pct_start=0.1, cycle_momentum=False)
    loss = torch.nn.CrossEntropyLoss(label_smoothing=0.1) if is_single_label else torch.nn.BCEWithLogitsLoss()
    for batch, indices in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), step_count):
        optimizer.zero_grad()
        loss(runner.compute_logits(batch), labels[indices].to(runner.device)).backward()
        optimizer.step()
        schedule.step()
    print(f"global step {step_count}", flush=True)
    model.eval()
    test_images = _Images(arrays["test_paths"], settings["size"], crop_pct=1)
    with torch.inference_mode():
        logits = torch.cat([runner.compute_logits(batch) for batch, _ in torch.utils.data.DataLoader(test_images, 32)])
    np.save(settings["output_file"], (logits.softmax(1) if is_single_label else logits.sigmoid()).cpu().numpy())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
