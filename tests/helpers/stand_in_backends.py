"""Backends that stand in for the CUDA backend in its trial, on a CPU."""

import dataclasses
import os
import time

import tensorflow as tf

from densenet_slim.backends.conv_gradient import attach_gradient
from densenet_slim.backends.xla import XlaBackend


@dataclasses.dataclass(frozen=True)
class Slow(XlaBackend):
    def create_buffer(self, first, reserved_channels=0):
        if reserved_channels:
            matrix = tf.fill([600, 600], tf.cast(first[0, 0, 0, 0], tf.float32)) + tf.eye(600)
            first += tf.stop_gradient(tf.cast(tf.minimum(tf.reduce_min(tf.abs(matrix @ matrix)), 0), first.dtype))
        return super().create_buffer(first, reserved_channels)


@dataclasses.dataclass(frozen=True)
class _ChangedInOneLayer(XlaBackend):
    """Applies `change_map` to the first layer of the second block."""

    def create_buffer(self, first, reserved_channels=0):
        buffer = super().create_buffer(first, reserved_channels)
        if tf.compat.v1.get_variable_scope().name.endswith("block2"):
            append = buffer.append
            buffer.append = lambda new: append(self.change_map(new) if len(buffer.maps) == 1 else new)
        return buffer


class WrongOutput(_ChangedInOneLayer):
    def change_map(self, values):
        return values * 1.1


class WrongGradient(_ChangedInOneLayer):
    def change_map(self, values):
        return attach_gradient(values, lambda gradient: [gradient * 1.2], values)


class Unrepeatable(_ChangedInOneLayer):
    def change_map(self, values):
        return values * tf.cast(tf.where(tf.random.uniform(values.shape) < 0.01, 1.001, 1.0), values.dtype)


class Crashing(_ChangedInOneLayer):
    def change_map(self, values):
        os.abort()


class Hanging(_ChangedInOneLayer):
    def change_map(self, values):
        time.sleep(3600)
