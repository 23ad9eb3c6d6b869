"""DenseNets in PyTorch: torchvision's for ImageNet, and the paper's small ones, which it lacks."""

from typing import Any

import torch
from torch import nn

from densenet_slim.nets.specs import get_spec


def _create_bn_relu_conv(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv]


class _DenseLayer(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, super().forward(x)], 1)


def _build_small_densenet(name: str, classes: int) -> nn.Module:
    spec = get_spec(name)
    width, growth = spec.stem_channels, spec.growth
    modules = _create_bn_relu_conv(3, width, 3)[2:]
    for stage, layers in enumerate(spec.blocks, 1):
        for _ in range(layers):
            bottleneck = _create_bn_relu_conv(width, 4 * growth, 1) if spec.bottleneck else []
            modules.append(
                _DenseLayer(*bottleneck, *_create_bn_relu_conv(4 * growth if bottleneck else width, growth, 3))
            )
            width += growth
        if stage < len(spec.blocks):
            modules += [*_create_bn_relu_conv(width, int(width * spec.compression), 1), nn.AvgPool2d(2)]
            width = int(width * spec.compression)
    return nn.Sequential(
        *modules,
        *_create_bn_relu_conv(width, 1, 1)[:2],
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, classes),
    )


def _build_imagenet_densenet(name: str, classes: int) -> nn.Module:
    import torchvision  # only here, so that its import does not count towards a small network's start-up

    return torchvision.models.get_model(name, num_classes=classes)


class Runner:
    """A model on the GPU if there is one, as set by `bfloat16`, `channels_last` and `compiled` (or its mode)."""

    def __init__(self, settings: dict[str, Any], model: nn.Module | None = None) -> None:
        torch.backends.cudnn.benchmark = True
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._layout = torch.channels_last if settings["channels_last"] else torch.contiguous_format
        self._bfloat16 = settings["bfloat16"]
        if model is None:
            build = _build_small_densenet if get_spec(settings["model"]).stem == "small" else _build_imagenet_densenet
            model = build(settings["model"], settings["classes"])
        self.model = model.to(self.device, memory_format=self._layout)
        mode = "default" if settings["compiled"] is True else settings["compiled"]
        self._forward = torch.compile(self.model, dynamic=False, mode=mode) if mode else self.model

    def compute_logits(self, images: torch.Tensor) -> torch.Tensor:
        forward = self._forward if self.model.training else self.model
        with torch.autocast(self.device, torch.bfloat16, enabled=self._bfloat16):
            return forward(images.to(self.device).contiguous(memory_format=self._layout)).float()

    def run_step(
        self, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: torch.Tensor, label_smoothing: float = 0
    ) -> Any:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(
            self.compute_logits(images), labels.to(self.device), label_smoothing=label_smoothing
        )
        loss.backward()
        optimizer.step()
        return loss.detach()

    @torch.inference_mode()
    def compute_accuracy(self, batches: Any) -> float:
        self.model.eval()
        is_correct = [self.compute_logits(images).argmax(1).cpu() == labels for images, labels in batches]
        return float(torch.cat(is_correct).float().mean())
