"""Estimates a step's memory, because the system kills a process that exhausts host memory without an error."""

import math

import psutil

from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.utils.errors import UserError

_GIB = 1 << 30


def estimate_step_bytes(plan: TrainingPlan) -> int:
    """Returns a lower bound: the weights, their gradients, and the activations that the backward pass reads."""
    weight_count = sum(math.prod(shape) for shape in plan.variables.shapes.values())
    input_sizes = [shape.num_elements() for shape in plan.variables.outputs.input_shapes.values()]
    trains_backbone = not plan.frozen_names.union(plan.variables.head_names).issuperset(plan.variables.shapes)
    stores_activations = trains_backbone and plan.compute.stores_activations
    activation_count = sum(input_sizes) if stores_activations else 2 * max(input_sizes, default=0)
    activation_bytes = activation_count * plan.recipe.batch_size * plan.compute.dtype.size
    return (12 * weight_count + activation_bytes) * plan.options.num_clones


def check_memory(plan: TrainingPlan) -> None:
    """Raises UserError if a step on the CPU cannot fit in physical memory."""
    if plan.cluster.on_gpu:  # its allocator raises an error of its own
        return
    required_bytes, physical_bytes = estimate_step_bytes(plan), psutil.virtual_memory().total
    if required_bytes > physical_bytes:
        detail = f"a step needs at least {required_bytes / _GIB:.0f} GiB, but the host has {physical_bytes / _GIB:.0f}"
        raise create_memory_error(plan, detail, required_bytes / physical_bytes)


def create_memory_error(plan: TrainingPlan, detail: str, excess: float = 1) -> UserError:
    """Returns an error that suggests a smaller batch. `excess` is required memory divided by available memory."""
    batch_size = plan.recipe.batch_size
    split_count = min(2 ** math.ceil(math.log2(1.5 * excess)), batch_size)
    accumulation_steps = split_count * plan.options.accumulation_steps
    flags = f"--batch_size={batch_size // split_count} --accumulation_steps={accumulation_steps}"
    alternative = "" if plan.options.memory_efficient else ", or --memory_efficient"
    return UserError(f"out of memory: {detail}. Try {flags}{alternative}")
