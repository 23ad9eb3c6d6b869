"""The mutable state of a run, stored as one flat vector for each role so that an update takes few ops."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.model_card import Weights
from densenet_slim.nets.backend import Backend
from densenet_slim.training.variables import BIAS, HEAD, KERNELS, MOVING, NORMS

EMA_SLOT = storage.EMA_SUFFIX.lstrip("/")


def _create_variable(value: np.ndarray | np.generic) -> tf.Variable:
    """Returns a per-replica variable. The copies stay equal because every replica applies the same updates."""
    synchronization, aggregation = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.ONLY_FIRST_REPLICA
    return tf.Variable(value, trainable=False, synchronization=synchronization, aggregation=aggregation)


class ParameterGroup:
    """The variables of one role, concatenated in `values`, and the optimizer's `slots` in the same layout."""

    def __init__(self, names: list[str], tensors: Weights, slots: Mapping[str, float | None]) -> None:
        """Reads `names` from `tensors`. A missing slot starts at its value in `slots`, or for None at the weights."""
        self.shapes = {name: tensors[name].shape for name in names}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]

        def create_flat_variable(suffix: str, initial_value: float | None) -> tf.Variable:
            defaults = (
                tensors[name] if initial_value is None else np.full_like(tensors[name], initial_value) for name in names
            )
            parts = (tensors.get(name + suffix, value) for name, value in zip(names, defaults, strict=True))
            return _create_variable(np.concatenate([part.ravel() for part in parts]))

        self.values = create_flat_variable("", None)
        self.slots = {slot: create_flat_variable(f"/{slot}", initial_value) for slot, initial_value in slots.items()}


class TrainingState:
    """The parameter groups, the step and the loss scale. Frozen weights are constants outside the groups."""

    def __init__(
        self,
        roles: Mapping[str, str],
        tensors: Weights,
        frozen_names: frozenset[str],
        slots: Callable[[str], Mapping[str, float]],
        averaged: bool,
    ) -> None:
        """Creates the variables, and must be called in the strategy's scope.

        Args:
            roles: Each variable's role, in order of use.
            tensors: The weights, and when resuming also the slots, the step and the loss scale.
            frozen_names: The variables that never change.
            slots: Returns the initial values of a role's optimizer slots.
            averaged: Whether to keep an exponential moving average (EMA) of the weights.
        """
        self.frozen_weights = {name: tensors[name] for name in roles if name in frozen_names}
        self.groups: dict[str, ParameterGroup] = {}
        for role in (KERNELS, NORMS, HEAD, BIAS, MOVING):
            if names := [name for name in roles if roles[name] == role and name not in frozen_names]:
                initial_slots = {**({} if role == MOVING else slots(role)), **({EMA_SLOT: None} if averaged else {})}
                self.groups[role] = ParameterGroup(names, tensors, initial_slots)
        self.step = _create_variable(np.int64(tensors.get(storage.GLOBAL_STEP, 0)))
        self.loss_scale = _create_variable(np.float32(tensors.get("loss_scale", 2.0**15)))
        self._averaged = averaged

    @property
    def trainable_groups(self) -> dict[str, ParameterGroup]:
        return {role: group for role, group in self.groups.items() if role != MOVING}

    def read_groups(self, dtype: tf.DType, averages: bool = False) -> dict[str, tf.Tensor]:
        """Returns each group's vector by role, with the kernels cast to `dtype`. `averages` selects the EMA if kept."""
        vectors = {}
        for role, group in self.groups.items():
            flat = (group.slots[EMA_SLOT] if averages and self._averaged else group.values).read_value()
            vectors[role] = tf.cast(flat, dtype) if role == KERNELS else flat
        return vectors

    def split_weights(self, vectors: Mapping[str, tf.Tensor], backend: Backend) -> dict[str, tf.Tensor | np.ndarray]:
        """Returns every weight by name, given the result of `read_groups`."""
        weights = dict(self.frozen_weights)
        for role, vector in vectors.items():
            shapes = self.groups[role].shapes
            weights.update(zip(shapes, backend.split_weights(vector, list(shapes.values())), strict=True))
        return weights

    def to_tensors(self, strategy: tf.distribute.Strategy) -> Weights:
        """Returns the contents of a checkpoint under slim's names, without communicating with other workers."""

        def read_local(variable: tf.Variable) -> np.ndarray:
            return strategy.experimental_local_results(variable)[0].numpy()

        tensors = {**self.frozen_weights, "loss_scale": read_local(self.loss_scale)}
        if self._averaged:
            tensors |= {name + storage.EMA_SUFFIX: value for name, value in self.frozen_weights.items()}
        for group in self.groups.values():
            for suffix, variable in {"": group.values, **{f"/{k}": v for k, v in group.slots.items()}}.items():
                parts = np.split(read_local(variable), np.cumsum(group.sizes[:-1]))
                for (name, shape), part in zip(group.shapes.items(), parts, strict=True):
                    tensors[name + suffix] = part.reshape(shape)
        return tensors
