"""Slim's factory, and the registry in which every command resolves --model_name.

To add a network, put its function in `networks_map` and its arg scope in `arg_scopes_map`. As in slim, the function
takes `(images, num_classes, is_training)`, returns `(logits, end_points)` and has a `default_image_size`, and the arg
scope takes `weight_decay`.

Resolving a name does not import TensorFlow, unless a registered network's module does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import specs

if TYPE_CHECKING:
    import tensorflow as tf

TRACE_LOCK = threading.RLock()  # all threads share slim's arg scopes, so one network is built at a time

NetworkFn = Callable[..., tuple["tf.Tensor", dict[str, "tf.Tensor"]]]


@dataclass(frozen=True)
class DenseNetFn:
    """`densenet.densenet` for one spec, in a variable scope of that name, with dropout off by default."""

    spec: specs.DenseNetSpec

    @property
    def default_image_size(self) -> int:
        return self.spec.default_image_size

    def __call__(self, images: tf.Tensor, *args: Any, **kwargs: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        from . import densenet

        defaults: dict[str, Any] = {"scope": self.spec.name, "spec": self.spec, "dropout_keep_prob": 1.0}
        return densenet.densenet(images, *args, **(defaults | kwargs))


def densenet_arg_scope(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns `densenet.densenet_arg_scope(*args, **kwargs)`."""
    from . import densenet

    return densenet.densenet_arg_scope(*args, **kwargs)


networks_map: dict[str, NetworkFn] = {name: DenseNetFn(spec) for name, spec in specs.NAMED_SPECS.items()}
arg_scopes_map: dict[str, Callable[..., Any]] = dict.fromkeys(networks_map, densenet_arg_scope)


def get_spec(name: str) -> specs.NetworkSpec:
    """Returns the spec of a name in `networks_map`, or of densenet_[b|c|bc]_DEPTH_GROWTH.

    Raises:
        ValueError: If the name is unknown.
    """
    function = networks_map.get(name)
    if function is None:
        return specs.get_spec(name, known_names=networks_map)
    if isinstance(function, DenseNetFn):
        return function.spec
    return specs.SlimSpec(name, getattr(function, "default_image_size", specs.DENSENET121.default_image_size))


def get_network_fn(
    name: str | specs.NetworkSpec, num_classes: int | None, weight_decay: float = 0.0, is_training: bool = False
) -> NetworkFn:
    """Returns `fn(images, **kwargs) -> (logits, end_points)`, which has a `default_image_size`.

    Args:
        name: A name that `get_spec` resolves, or a spec.
        num_classes: The number of logits. With 0 or None, the function returns features.
        weight_decay: The L2 coefficient of the kernels' regularization losses.
        is_training: Whether to use the batch's statistics, and dropout.

    Raises:
        ValueError: If the name is unknown.
    """
    import tf_slim as slim

    spec = get_spec(name) if isinstance(name, str) else name
    function: NetworkFn
    arg_scope: Callable[..., Any]
    if isinstance(spec, specs.DenseNetSpec):
        function, arg_scope = DenseNetFn(spec), densenet_arg_scope
    elif spec.name in networks_map and spec.name in arg_scopes_map:
        function, arg_scope = networks_map[spec.name], arg_scopes_map[spec.name]
    else:
        raise ValueError(f"the network {spec.name!r} must be in both networks_map and arg_scopes_map of nets_factory")

    def network_fn(images: tf.Tensor, **kwargs: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        with slim.arg_scope(arg_scope(weight_decay=weight_decay)):
            return function(images, num_classes=num_classes, is_training=is_training, **kwargs)

    network_fn.default_image_size = spec.default_image_size  # type: ignore[attr-defined]
    return network_fn
