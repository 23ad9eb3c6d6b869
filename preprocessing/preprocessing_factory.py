"""Slim's factory: from a name to a preprocessing function."""

from densenet_slim.transforms.presets import get_preprocessing

__all__ = ["get_preprocessing"]
