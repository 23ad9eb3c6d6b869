"""Resolves --preprocessing_name to the name of a preset. Imports no TensorFlow."""

from densenet_slim.nets.specs import get_spec
from densenet_slim.utils.errors import UserError

_PAPER_NAMES = ("densenet_paper_cifar", "densenet_paper_svhn", "densenet_paper_imagenet")
NAMES = (*_PAPER_NAMES, "pudae", "cifarnet", "lenet", "inception", "vgg")
_FAMILIES = {"inception": "inception", "mobilenet": "inception", "vgg": "vgg", "resnet": "vgg"}


def resolve_preset_name(name: str) -> str:
    """Returns the one of `NAMES` that a preset's or a network's `name` selects. Raises UserError if it is unknown."""
    name = _FAMILIES.get(name.split("_")[0], name)
    if name in NAMES:
        return name
    try:
        return "densenet_paper_cifar" if get_spec(name).stem == "small" else "pudae"
    except ValueError:
        raise UserError(f"unknown preprocessing {name!r}; choose a model's name or {', '.join(NAMES)}") from None
