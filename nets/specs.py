"""The table of networks. Imports no TensorFlow."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

MAX_DEPTH = 1000
MAX_GROWTH = 256


@dataclass(frozen=True)
class DenseNetSpec:
    """One DenseNet. Stems: `imagenet` is a 7x7/2 conv, BN, ReLU and a max pool; `bare` lacks that BN and
    ReLU; `small` is one 3x3 conv."""

    name: str
    blocks: tuple[int, ...]
    growth: int
    stem_channels: int
    stem: Literal["imagenet", "bare", "small"] = "imagenet"
    bottleneck: bool = True
    compression: float = 0.5
    extra_pool: bool = False  # a second average pool after the first transition
    same_padding: bool = False  # TensorFlow's asymmetric SAME padding in the stem, as pudae's checkpoints expect
    epsilon: float = 1e-5

    @property
    def default_image_size(self) -> int:
        return 32 if self.stem == "small" else 224

    @property
    def min_image_size(self) -> int:
        """The smallest side that leaves one pixel after the last pool."""
        side = 2 ** (len(self.blocks) - 1 + self.extra_pool)
        return side if self.stem == "small" else 4 * side - 3

    @property
    def output_strides(self) -> tuple[int, ...]:
        """The total stride after the stem, and after each later pool."""
        return tuple((1 if self.stem == "small" else 4) << index for index in range(len(self.blocks) + self.extra_pool))


@dataclass(frozen=True)
class SlimSpec:
    """Any other network. Its function is `nets_factory.networks_map[name]`."""

    name: str
    default_image_size: int
    min_image_size = 1


NetworkSpec = DenseNetSpec | SlimSpec

DENSENET121 = DenseNetSpec("densenet121", (6, 12, 24, 16), 32, 64)

NAMED_SPECS = {
    spec.name: spec
    for spec in (
        DENSENET121,
        DenseNetSpec("densenet161", (6, 12, 36, 24), 48, 96),
        DenseNetSpec("densenet169", (6, 12, 32, 32), 32, 64),
        DenseNetSpec("densenet201", (6, 12, 48, 32), 32, 64),
        DenseNetSpec("densenet264", (6, 12, 64, 48), 32, 64),
        DenseNetSpec("densenet121_extra_pool", (6, 12, 24, 16), 32, 64, stem="bare", extra_pool=True),
        DenseNetSpec("densenet_cifar", (6, 12, 24, 16), 12, 24, stem="small"),
    )
} | {"densenet": DENSENET121}


def get_spec(name: str, known_names: Iterable[str] = NAMED_SPECS) -> DenseNetSpec:
    """Returns a named DenseNet, or the paper's three-block one for densenet_[b|c|bc]_DEPTH_GROWTH.

    Raises:
        ValueError: For any other name. The message lists `known_names`.
    """
    if name in NAMED_SPECS:
        return NAMED_SPECS[name]
    match = re.fullmatch(r"densenet_(?:(bc|b|c)_)?([0-9]+)_([0-9]+)", name)
    if not match:
        choices = ", ".join([*known_names, "densenet_L_K", "densenet_bc_L_K", "densenet_b_L_K", "densenet_c_L_K"])
        raise ValueError(f"unknown model {name!r}; choose from {choices} (L is the depth, K the growth rate)")
    kind, depth, growth = match[1] or "", int(match[2]), int(match[3])
    step = 6 if "b" in kind else 3
    if depth > MAX_DEPTH or not 1 <= growth <= MAX_GROWTH:
        raise ValueError(f"{name}: the depth is limited to {MAX_DEPTH}, and the growth rate to 1..{MAX_GROWTH}")
    layers, remainder = divmod(depth - 4, step)
    if remainder or layers < 1:
        lower_depth = 4 + step * max(layers, 1)
        raise ValueError(
            f"{name}: the depth less 4 must be a positive multiple of {step}; try {lower_depth} or {lower_depth + step}"
        )
    stem_channels = 2 * growth if kind == "bc" else 16
    return DenseNetSpec(name, (layers,) * 3, growth, stem_channels, "small", "b" in kind, 0.5 if "c" in kind else 1.0)


def get_name(spec: DenseNetSpec) -> str:
    """Returns the name that `get_spec` resolves to the layers of `spec`, or else a name that describes them."""
    candidates, depth = list(NAMED_SPECS.values()), 2 * sum(spec.blocks) + 4
    if len(spec.blocks) == 3 and depth % 6 == 4 and depth <= MAX_DEPTH:
        candidates += [get_spec(f"densenet_{kind}_{depth}_{spec.growth}") for kind in ("bc", "b")]
    description = f"densenet_{spec.stem}_blocks_{'_'.join(map(str, spec.blocks))}_growth_{spec.growth}"
    return next((each.name for each in candidates if each == replace(spec, name=each.name)), description)
