"""Loads weights into the variables of a user's own `tf.Graph`."""

import os
from collections.abc import Callable, Sequence

import tensorflow as tf

from densenet_slim.checkpoints import loading
from densenet_slim.checkpoints.importers import assembly
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.utils.errors import UserError

tf1 = tf.compat.v1


def create_init_fn(
    checkpoint_path: str | os.PathLike[str] | LoadedCheckpoint,
    scope: str | None = None,
    exclude_scopes: Sequence[str] = (),
) -> Callable[[tf.compat.v1.Session], None]:
    """Returns `fn(session)`, which assigns a checkpoint's weights to the default graph's variables.

    Call it after building the network. It adds no op to the graph, and ignores weights that the graph lacks.

    Args:
        checkpoint_path: Anything that --checkpoint_path takes, or the result of `loading.load_weights`.
        scope: The network's full variable scope in the graph, if it is not the checkpoint's root scope.
        exclude_scopes: Prefixes of variables to leave unchanged, relative to `scope`, such as `["logits"]`.

    Raises:
        UserError: If the weights cannot be read, no variable matches them, or a model variable under `scope` is
            missing from them or has another shape.
    """
    if isinstance(checkpoint := checkpoint_path, str | os.PathLike):
        checkpoint = loading.load_weights(checkpoint)
        if getattr(checkpoint.card.spec, "same_padding", False):  # a graph built by name would give wrong logits
            raise UserError(
                f"{checkpoint.source} needs SAME padding in the stem; read it with load_weights, build the network "
                "from its card.spec, and pass it to create_init_fn in place of the path"
            )
    prefix = f"{scope.rstrip('/')}/" if scope else ""
    weights = {prefix + name.partition("/")[2] if scope else name: x for name, x in checkpoint.weights.items()}
    roots = (prefix,) if scope else tuple({name.partition("/")[0] + "/" for name in weights})
    excluded = tuple(root + relative_scope for root in roots for relative_scope in exclude_scopes)
    variables = {
        v.op.name: v for v in tf1.global_variables() if v.op.name in weights and not v.op.name.startswith(excluded)
    }
    if not variables:
        raise UserError(
            f"the default graph has no variable of {checkpoint.source} under {roots[0]}; check scope={scope!r}"
        )
    for name in (variable.op.name for variable in tf1.model_variables()):
        if name.startswith(roots) and not name.startswith(excluded) and name not in weights:
            raise UserError(f"{checkpoint.source} lacks {name}; add its scope to exclude_scopes")
    assembly.check_shapes(checkpoint.source, weights, {name: tuple(v.shape) for name, v in variables.items()})
    feed = {variable.initializer.inputs[1]: weights[name] for name, variable in variables.items()}

    def init_fn(session: tf.compat.v1.Session) -> None:
        session.run([variable.initializer for variable in variables.values()], feed)

    return init_fn
