"""Slim's optimizers, as the TensorFlow ops that it ran, and Muon. Slots have TensorFlow 1's names."""

import tensorflow as tf

from densenet_slim.training.config.backend_selection import ComputeConfig
from densenet_slim.training.config.recipes import SHORT, Recipe
from densenet_slim.training.optimization import muon
from densenet_slim.training.state import ParameterGroup
from densenet_slim.training.variables import KERNELS, NORMS

ops = tf.raw_ops


def _select_rule(recipe: Recipe, role: str) -> str:
    return "adam" if recipe.optimizer == "muon" and role != KERNELS else recipe.optimizer


def get_initial_slots(recipe: Recipe, role: str) -> dict[str, float]:
    """Returns the initial value of each optimizer slot, by name, for the parameter group of `role`."""
    return {
        "adadelta": {"Adadelta": 0.0, "Adadelta_1": 0.0},
        "adagrad": {"Adagrad": recipe.adagrad_initial_accumulator_value},
        "adam": {"Adam": 0.0, "Adam_1": 0.0},
        "ftrl": {"Ftrl": recipe.ftrl_initial_accumulator_value, "Ftrl_1": 0.0},
        "momentum": {"Momentum": 0.0},
        "nesterov": {"Momentum": 0.0},
        "muon": {"Muon": 0.0},
        "rmsprop": {"RMSProp": 1.0, "RMSProp_1": 0.0},
    }.get(_select_rule(recipe, role), {})


def apply_gradient(
    recipe: Recipe,
    role: str,
    group: ParameterGroup,
    gradient: tf.Tensor,
    learning_rate: tf.Tensor,
    step: tf.Tensor,
    compute: ComputeConfig,
) -> None:
    """Updates `group` and its slots by the flat `gradient`, after `step` completed steps."""
    rule, slots = _select_rule(recipe, role), [group.slots[name] for name in get_initial_slots(recipe, role)]
    learning_rate *= 1 if role == KERNELS else recipe.norm_rate if role == NORMS else recipe.head_rate
    common = {"var": group.values.handle, "lr": learning_rate, "grad": gradient}
    first, second = [*(slot.handle for slot in slots), None, None][:2]
    epsilon, keeps_scale = recipe.opt_epsilon, recipe.variant == SHORT
    dtype = tf.bfloat16 if compute.dtype == tf.bfloat16 else tf.float32  # of Muon's matrix products
    if rule == "muon" and compute.name == "cpu" and dtype == tf.float32:
        muon.apply_cpu_kernel(group, slots[0], gradient, learning_rate, recipe.momentum, keeps_scale)
    elif rule == "muon":
        velocity = slots[0] * recipe.momentum + gradient
        slots[0].assign(velocity)
        direction = gradient + recipe.momentum * velocity
        settings = dtype, compute.jit_compile, keeps_scale
        group.values.assign(muon.compute_next_values(group, direction, learning_rate, *settings))
    elif rule == "sgd":
        ops.ResourceApplyGradientDescent(var=group.values.handle, alpha=learning_rate, delta=gradient)
    elif rule in ("momentum", "nesterov"):
        ops.ResourceApplyMomentum(**common, accum=first, momentum=recipe.momentum, use_nesterov=rule == "nesterov")
    elif rule == "rmsprop":
        decays = {"rho": recipe.rmsprop_decay, "momentum": recipe.rmsprop_momentum}
        ops.ResourceApplyRMSProp(**common, **decays, ms=first, mom=second, epsilon=epsilon)
    elif rule == "adam":
        betas = {"beta1": recipe.adam_beta1, "beta2": recipe.adam_beta2}
        powers = {f"{name}_power": beta ** tf.cast(step + 1, tf.float32) for name, beta in betas.items()}
        ops.ResourceApplyAdam(**common, **betas, **powers, m=first, v=second, epsilon=epsilon)
    elif rule == "adagrad":
        ops.ResourceApplyAdagrad(**common, accum=first)
    elif rule == "adadelta":
        ops.ResourceApplyAdadelta(**common, accum=first, accum_update=second, rho=recipe.adadelta_rho, epsilon=epsilon)
    else:
        terms = {"l1": recipe.ftrl_l1, "l2": recipe.ftrl_l2, "lr_power": recipe.ftrl_learning_rate_power}
        ops.ResourceApplyFtrl(**common, **terms, accum=first, linear=second)
