"""The variables of a network: their shapes, roles, regularizers and initial values."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints.model_card import ModelCard, Weights
from densenet_slim.nets import functional, nets_factory
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.utils.errors import UserError

tf1 = tf.compat.v1
# Roles: kernels and matrices, other trainable vectors, the classifier's matrix and bias, and moving statistics.
KERNELS, NORMS, HEAD, BIAS, MOVING = "kernels", "norms", "head", "bias", "moving"


@dataclasses.dataclass(frozen=True)
class NetworkVariables:
    """What the trainer knows of a network. Dictionaries are keyed by variable name, in order of use.

    Attributes:
        initial_values: The values that a run without --checkpoint_path starts from.
        outputs: The symbolic forward pass of one image.
        head_names: The variables whose shape depends on the number of classes.
        moving_names: The moving statistics, which each training step updates.
        constant_names: The other non-trainable variables.
        penalties: The L1 and L2 coefficients of each regularized variable. None for a DenseNet, whose weight decay
            is applied to whole parameter groups.
    """

    initial_values: Weights
    outputs: functional.Outputs
    head_names: list[str]
    moving_names: frozenset[str]
    constant_names: frozenset[str] = frozenset()
    penalties: dict[str, tuple[float, float]] | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self.initial_values.items()}

    def get_role(self, name: str) -> str:
        """Returns the role of the variable `name`, which selects its parameter group."""
        if name in self.moving_names:
            return MOVING
        matrix_role, vector_role = (HEAD, BIAS) if name in self.head_names else (KERNELS, NORMS)
        return matrix_role if self.initial_values[name].ndim > 1 else vector_role


def describe_variables(card: ModelCard, seed: int, weight_decay: float) -> NetworkVariables:
    """Builds the card's network once, and returns its variables with initial values determined by `seed`.

    Raises:
        UserError: If a network from `nets_factory` cannot be built for the card's input, or cannot be trained.
    """
    size, channels = card.transform.size, card.transform.network_channels
    if isinstance(card.spec, DenseNetSpec):
        shapes, outputs = functional.describe_network(card.spec, card.num_classes, size, channels)
        head_names, moving_names = ([name for name in shapes if part in name] for part in ("/logits/", "/moving_"))
        return NetworkVariables(create_random_weights(shapes, seed), outputs, head_names, frozenset(moving_names))
    height, width = card.transform.shape
    try:
        with nets_factory.TRACE_LOCK:
            return _describe_slim_variables(card, [1, height, width, channels], seed, weight_decay)
    except ValueError as error:
        raise UserError(
            f"cannot train --model_name={card.spec.name} on {height}x{width}x{channels} images: {error}"
        ) from error


def create_random_weights(shapes: dict[str, tuple[int, ...]], seed: int) -> Weights:
    """Returns a DenseNet's initial weights, distributed as under `densenet_arg_scope`, without running a graph."""
    generator = np.random.default_rng(seed)

    def sample_value(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, name.endswith(("gamma", "variance")), np.float32)
        if "/logits/" in name:
            return generator.uniform(-1, 1, shape).astype(np.float32) / math.sqrt(shape[2])
        return generator.standard_normal(shape, np.float32) * math.sqrt(2 / (shape[0] * shape[1] * shape[3]))

    return {name: sample_value(name, shape) for name, shape in shapes.items()}


def _describe_slim_variables(
    card: ModelCard, input_shape: list[int], seed: int, weight_decay: float
) -> NetworkVariables:
    def create_variables(num_classes: int) -> dict[str, tf.Variable]:
        nets_factory.get_network_fn(card.spec, num_classes, float(weight_decay), True)(tf.zeros(input_shape))
        return {variable.op.name: variable for variable in tf1.global_variables()}

    with tf.Graph().as_default():
        with_extra_class = create_variables(card.num_classes + 1)
    # The session's own thread pool leaves the process-wide one to be sized by the caller.
    config = tf1.ConfigProto(use_per_session_threads=True)
    with tf.Graph().as_default(), tf.device("CPU:0"), tf1.Session(config=config) as session:
        tf1.set_random_seed(seed)
        variables = create_variables(card.num_classes)
        session.run(tf1.global_variables_initializer())
        values = dict(zip(variables, map(np.array, session.run(list(variables.values()))), strict=True))
        penalties = _measure_penalties(session)
        images = tf.zeros(input_shape)
        outputs = functional.apply(card.spec, values, images, functional.Mode(True), num_classes=card.num_classes)
        if duplicates := tf1.global_variables()[len(variables) :]:
            raise ValueError(f"{duplicates[0].op.name} must come from get_variable or a slim layer, not tf.Variable")
        trainable_names = {variable.op.name for variable in tf1.trainable_variables()}
    if not outputs.logits.shape.is_compatible_with([1, card.num_classes]):
        raise ValueError(f"the logits of one image have shape {outputs.logits.shape}, expected (1, {card.num_classes})")
    extra_class_shapes = {name: variable.shape for name, variable in with_extra_class.items()}
    head_names = [name for name, value in values.items() if extra_class_shapes.get(name, value.shape) != value.shape]
    moving_names = frozenset(f"{scope}/moving_{moment}" for scope in outputs.moments for moment in ("mean", "variance"))
    constant_names = frozenset(values.keys() - trainable_names - moving_names)
    return NetworkVariables(values, outputs, head_names, moving_names, constant_names, penalties)


def _measure_penalties(session: tf.compat.v1.Session) -> dict[str, tuple[float, float]]:
    """Returns the (L1, L2) coefficients of the graph's regularization loss, by variable. Overwrites the variables.

    Slim's layers do not expose their regularizers, but the loss's gradient at a positive value w is L1 + L2 * w.
    """
    variables = tf1.trainable_variables()
    pairs = zip(variables, tf.gradients(tf1.losses.get_regularization_loss(), variables), strict=True)
    slopes = {variable.op.name: tf.reshape(gradient, [-1])[0] for variable, gradient in pairs if gradient is not None}
    samples = []
    for value in (1, 2, 3):
        session.run([variable.assign(tf.fill(variable.shape, float(value))) for variable in variables])
        samples.append(session.run(slopes))
    penalties = {}
    for name in slopes:
        first, second, third = (float(sample[name]) for sample in samples)
        if not math.isclose(first + third, 2 * second, rel_tol=1e-4):
            raise ValueError(f"the regularizer of {name} is not a sum of L1 and L2 terms")
        penalties[name] = 2 * first - second, second - first
    return penalties
