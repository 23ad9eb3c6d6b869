"""Records the operations of `nets.densenet` by building it in a TensorFlow graph. `topology` caches the result."""

import dataclasses
from typing import Any

import tensorflow as tf

from densenet_slim.checkpoints.topology import IMAGES, TRACE_LOCK, Operation, VariableShapes
from densenet_slim.nets import functional
from densenet_slim.nets.backend import Backend, BatchNorm, FeatureBuffer, Features, to_tensor
from densenet_slim.nets.specs import DenseNetSpec


@dataclasses.dataclass(frozen=True)
class _Recorder(Backend):
    """A backend that records each operation, under the name of the op of its output tensor."""

    variable_names: dict[Any, str] = dataclasses.field(default_factory=dict)  # by their placeholder's `ref()`
    operations: dict[str, Operation] = dataclasses.field(default_factory=dict)

    def create_buffer(self, first: Features, reserved_channels: int = 0) -> FeatureBuffer:
        buffer = _RecordingBuffer(first)
        buffer.recorder = self
        return buffer

    def get_names(self, *variables: tf.Tensor) -> tuple[str, ...]:
        return tuple(self.variable_names[variable.ref()] for variable in variables)

    def add_operation(self, kind: Any, output: tf.Tensor, inputs: list[tf.Tensor], **fields: Any) -> tf.Tensor:
        self.operations[output.op.name] = Operation(kind, output.op.name, tuple(x.op.name for x in inputs), **fields)
        return output


class _RecordingBuffer(FeatureBuffer):
    recorder: _Recorder

    def append(self, new: Features) -> None:
        inputs = [self.to_tensor(), to_tensor(new)]
        super().append(new)
        self.recorder.add_operation("concat", self.to_tensor(), inputs)

    def normalize(self, norm: BatchNorm) -> tf.Tensor:
        names = self.recorder.get_names(norm.gamma, norm.beta, *(norm.fixed_moments or ()))
        return self.recorder.add_operation(
            "batch_norm_relu", super().normalize(norm), [self.to_tensor()], variables=names, epsilon=norm.epsilon
        )

    def convolve(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool = False) -> Features:
        x, names = self.normalize(norm), self.recorder.get_names(kernel)
        if pool:
            x = self.recorder.add_operation("average_pool", tf.nn.avg_pool2d(x, 2, 2, "VALID"), [x])
        return self.recorder.add_operation("conv", tf.nn.conv2d(x, kernel, 1, "SAME"), [x], variables=names)


def trace_densenet(spec: DenseNetSpec) -> tuple[list[Operation], VariableShapes]:
    """Returns the operations in order of execution, and the variables' shapes for three channels and one class.

    The backend records the blocks, and the end points give the rest.
    """
    recorder, shapes = _Recorder(), VariableShapes()

    def get_variable(getter: Any, name: str, shape: Any, **kwargs: Any) -> tf.Tensor:
        shapes[name] = tuple(map(int, shape))
        placeholder = tf.compat.v1.placeholder(tf.float32, shape)
        recorder.variable_names[placeholder.ref()] = name
        return placeholder

    side = max(spec.default_image_size, spec.min_image_size)
    with TRACE_LOCK, tf.Graph().as_default() as graph:
        images = tf.compat.v1.placeholder(tf.float32, [1, side, side, 3], IMAGES)
        mode = functional.Mode(backend=recorder)
        end_points = functional.build_network(spec, 1, images, mode, get_variable).end_points
    stride, same_padding = (1, False) if spec.stem == "small" else (2, spec.same_padding)
    stem_fields = {"variables": (f"{spec.name}/conv1/weights",), "stride": stride, "same_padding": same_padding}
    x = recorder.add_operation("conv", end_points["conv1"], [images], **stem_fields)
    if spec.stem == "imagenet":  # its normalization is the first recorded operation
        x = graph.get_operation_by_name(next(iter(recorder.operations))).outputs[0]
    if "pool1" in end_points:
        recorder.add_operation("max_pool", end_points["pool1"], [x], same_padding=same_padding)
    if spec.extra_pool and "transition1" in end_points:
        recorder.add_operation("average_pool", end_points["transition1"], end_points["transition1"].op.inputs)
    x = recorder.add_operation("global_pool", end_points["global_pool"], [end_points["last_batch_norm_relu"]])
    classifier = tuple(f"{spec.name}/logits/{name}" for name in ("weights", "biases"))
    recorder.add_operation("conv", end_points["logits"], [x], variables=classifier)
    return [recorder.operations[op.name] for op in graph.get_operations() if op.name in recorder.operations], shapes
