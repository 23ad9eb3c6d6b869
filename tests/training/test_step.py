"""The step's arithmetic, against TensorFlow 1's optimizers and schedules, which slim used."""

import sys
import time

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_slim import tasks
from densenet_slim.nets import nets_factory
from densenet_slim.nets.backend import Backend
from densenet_slim.training import step, trainer
from densenet_slim.training.config import planning, recipes
from densenet_slim.training.config.backend_selection import ComputeConfig
from densenet_slim.training.config.recipes import Recipe
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.inputs import input_pipeline
from densenet_slim.training.optimization import muon, optimizers, schedules
from densenet_slim.training.state import ParameterGroup
from densenet_slim.training.variables import KERNELS
from densenet_slim.utils import hardware
from tests.helpers.training import (
    TINY,
    assert_close,
    make_options,
    read_metrics,
    read_tensors,
    run_optimized_xla_training,
    run_training,
)

tf1 = tf.compat.v1
TF1_OPTIMIZERS = {
    "adadelta": lambda: tf1.train.AdadeltaOptimizer(0.1, 0.95, 1.0),
    "adagrad": lambda: tf1.train.AdagradOptimizer(0.1, 0.1),
    "adam": lambda: tf1.train.AdamOptimizer(0.1, 0.9, 0.999, 1.0),
    "ftrl": lambda: tf1.train.FtrlOptimizer(0.1, -0.5, 0.1),
    "momentum": lambda: tf1.train.MomentumOptimizer(0.1, 0.9),
    "nesterov": lambda: tf1.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
    "rmsprop": lambda: tf1.train.RMSPropOptimizer(0.1, 0.9, 0.9, 1.0),
    "sgd": lambda: tf1.train.GradientDescentOptimizer(0.1),
}


@pytest.mark.parametrize("name", TF1_OPTIMIZERS)
def test_optimizers_match_slim(name):
    start, *gradients = np.float32(np.random.default_rng(0).normal(size=(5, 6)))
    recipe, expected, variable = Recipe(optimizer=name), TF1_OPTIMIZERS[name](), tf.Variable(start)
    group = ParameterGroup(["w"], {"w": start}, optimizers.get_initial_slots(recipe, KERNELS))
    for index, gradient in enumerate(map(tf.constant, gradients)):
        expected.apply_gradients([(gradient, variable)])
        optimizers.apply_gradient(
            recipe, KERNELS, group, gradient, tf.constant(0.1), tf.constant(index), ComputeConfig()
        )
    np.testing.assert_allclose(group.values.numpy(), variable.numpy(), rtol=1e-5)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 2000), st.floats(1, 300))
def test_schedules_match_slim(step, per_epoch):
    def compute_rate(**changes):
        return schedules.compute_learning_rate(Recipe(**changes), tf.constant(step), per_epoch, None)

    exponential = tf1.train.exponential_decay(0.01, step, int(2 * per_epoch), 0.94, staircase=True)()
    polynomial = tf1.train.polynomial_decay(0.01, step, int(2 * per_epoch), 0.0001)()
    np.testing.assert_allclose(compute_rate(), exponential, rtol=1e-4)
    np.testing.assert_allclose(compute_rate(learning_rate_decay_type="polynomial"), polynomial, rtol=1e-4)
    np.testing.assert_allclose(
        compute_rate(warmup_epochs=3), min(exponential, 0.01 * step / (3 * per_epoch)), rtol=1e-4
    )


def test_the_papers_recipes():
    cifar = recipes.resolve_recipe("paper", recipes.RecipeContext("cifar10", 50_000, True, 1, None), {})
    assert (cifar.batch_size, cifar.num_epochs, cifar.weight_decay, cifar.dropout_keep_prob) == (64, 300, 1e-4, 1)
    rates = [schedules.compute_learning_rate(cifar, tf.constant(step), 1, 300) for step in (149, 150, 224, 225)]
    np.testing.assert_allclose(rates, [0.1, 0.01, 0.01, 0.001], rtol=1e-6)
    svhn = recipes.resolve_recipe("paper", recipes.RecipeContext("svhn", 600_000, True, 1, None), {})
    assert (svhn.num_epochs, svhn.augment, svhn.dropout_keep_prob) == (40, False, 0.8)
    imagenet = recipes.resolve_recipe("paper", recipes.RecipeContext("imagenet", 1_281_167, False, 8, None), {})
    assert (imagenet.batch_size, imagenet.num_epochs, imagenet.milestones) == (32, 90, (1 / 3, 2 / 3))


@pytest.mark.parametrize("keeps_scale", [False, True])
def test_muon_follows_the_singular_vectors_of_each_kernel(keeps_scale):
    random = np.random.default_rng(0)
    shapes = {
        "a": (1, 1, 20, 4),
        "b": (3, 3, 3, 4),
        "c": (1, 1, 17, 4),
        "d": (1, 1, 3, 8),
        "e": (3, 3, 9, 5),
        "f": (1, 1, 9, 6),
    }
    kernels, directions = ({k: np.float32(random.normal(size=v)) for k, v in shapes.items()} for _ in range(2))
    group = ParameterGroup(list(shapes), kernels, {})
    flat = np.concatenate([direction.ravel() for direction in directions.values()])
    next_values = muon.compute_next_values(group, flat, 0.1, tf.float32, keeps_scale=keeps_scale)
    results = Backend().split_weights(next_values, list(shapes.values()))
    for name, new in zip(shapes, results, strict=True):
        columns = shapes[name][-1]
        factor = columns**0.5 / np.linalg.norm(kernels[name])
        moved = (kernels[name] * factor - new.numpy() * (factor if keeps_scale else 1)).reshape(-1, columns) / 0.1
        left, _, right = np.linalg.svd(directions[name].reshape(-1, columns), full_matrices=False)
        values = left.T @ moved @ right.T
        np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-3)
        assert np.all(np.abs(np.diag(values) - 1) < 0.35)


def test_a_masked_label_gives_no_gradient():
    logits, labels = tf.Variable([[0.3, -2.0, 1.0], [1.0, 1.0, 1.0]]), np.array([[1, -1, 0], [-1, -1, -1]])
    with tf.GradientTape() as tape:
        task = tasks.create_task("abc", "multi")
        loss = task.compute_losses(logits, tf.constant(labels), 0.1, task.compute_class_weights(labels))
    assert ((tape.gradient(loss, logits).numpy() == 0) == (labels == -1)).all()


def test_balancing_gives_each_class_equal_weight():
    labels = np.array([0] * 9 + [2])
    np.testing.assert_allclose(np.bincount(labels, TASK.compute_class_weights(labels)[labels]), [5, 0, 5], rtol=1e-6)


@pytest.mark.slow
def test_three_steps_equal_slims_in_a_session(color_records, tmp_path):
    flags = {
        "recipe": "slim",
        "learning_rate": 0.05,
        "moving_average_decay": 0.9,
        "label_smoothing": 0.1,
        "weight_decay": 0.01,
    }
    flags |= {"max_number_of_steps": 3, "log_every_n_steps": 1, "train_image_size": 16}
    actual = run_training(color_records, tmp_path, **flags)
    plan = planning.create_plan(make_options(color_records, tmp_path, **flags), Cluster(), None, None)
    pipeline = input_pipeline.InputPipeline(plan.train, plan.card.transform, plan.augmentation, 16, 8, 0)
    batches = [
        (pipeline.augment_batch(b)[0].numpy(), b["labels"].numpy())
        for b in pipeline.create_dataset(0, tf.distribute.InputContext()).take(3)
    ]
    with tf.Graph().as_default(), tf1.Session() as session:
        images, labels = tf1.placeholder(tf.float32, [8, 16, 16, 3]), tf1.placeholder(tf.int32, [8])
        logits, _ = nets_factory.get_network_fn(TINY, 3, 0.01, is_training=True)(images)
        tf1.losses.softmax_cross_entropy(tf.one_hot(labels, 3), logits, label_smoothing=0.1)
        loss, step = tf1.losses.get_total_loss(), tf1.train.get_or_create_global_step()
        train_op = tf1.train.RMSPropOptimizer(0.05, 0.9, 0.9, 1.0).minimize(loss)
        start = plan.variables.initial_values
        assign = [variable.assign(start[variable.op.name]) for variable in tf1.model_variables()]
        average = tf.train.ExponentialMovingAverage(0.9, step).apply(tf1.trainable_variables())
        shadows = [v.assign(start[v.op.name.rpartition("/")[0]]) for v in tf1.global_variables() if "Expon" in v.name]
        session.run(tf1.global_variables_initializer())
        session.run([assign, shadows])
        expected_losses = []
        for batch in batches:
            feeds = dict(zip((images, labels), batch, strict=True))
            expected_losses.append(session.run(loss, feeds))
            for operation in (train_op, average, step.assign_add(1)):
                session.run(operation, feeds)
        expected = session.run({v.op.name: v for v in tf1.global_variables() if "/moving_" not in v.name})
    assert_close({name: actual[name] for name in expected}, expected, 2e-5)
    np.testing.assert_allclose([row["loss"] for row in read_metrics(tmp_path)], expected_losses, rtol=1e-5)


TASK = tasks.create_task("abc")
SGD = {"recipe": "paper", "num_epochs": 1, "learning_rate": 0.02}


MIXUP = SGD | {"dropout_keep_prob": 1.0, "mixup": True, "moving_average_decay": 0.9}


@pytest.fixture(scope="module")
def default_backend_tensors(color_records, tmp_path_factory):
    return run_training(color_records, tmp_path_factory.mktemp("default"), **MIXUP)


@pytest.mark.parametrize(
    ("train", "changes"),
    [
        (run_training, {"memory_efficient": True}),
        (run_optimized_xla_training, {"xla": True}),
        (run_training, {"xla": True, "memory_efficient": True}),
    ],
    ids=["memory_efficient", "xla", "both"],
)
@pytest.mark.slow
def test_other_backends_take_the_same_steps(color_records, default_backend_tensors, tmp_path, train, changes):
    assert_close(train(color_records, tmp_path, **MIXUP, **changes), default_backend_tensors, 1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.slow
def test_the_gpus_program_learns_in_half_precision(color_records, tmp_path, precision):
    settings = {"precision": precision, "num_epochs": 8, "validation_fraction": 0.25, "train_image_size": 8}
    cluster = Cluster(tf.distribute.OneDeviceStrategy("CPU:0"), on_gpu=True)
    trainer.train_model(make_options(color_records, tmp_path, xla=True, **settings), cluster)
    assert read_metrics(tmp_path)[-1]["validation_accuracy"] == 1
    assert {value.dtype.name for value in read_tensors(tmp_path).values() if value.ndim} == {"float32"}


@pytest.mark.slow
def test_a_float16_overflow_skips_the_update_and_halves_the_loss_scale(color_records, tmp_path):
    loop = trainer.create_loop(
        make_options(color_records, tmp_path, precision="float16", **SGD), Cluster(), str(tmp_path)
    )
    pipeline = input_pipeline.InputPipeline(loop.plan.train, loop.plan.card.transform, loop.plan.augmentation, 16, 8, 0)
    batches = iter(pipeline.create_dataset(0, tf.distribute.InputContext()))
    run_steps = step.build_step_runner(loop.plan, loop.state, pipeline)
    for loss_scale, overflows in ((2.0**40, True), (2.0**4, False)):
        loop.state.loss_scale.assign(loss_scale)
        before = loop.state.to_tensors(Cluster().strategy)
        assert np.isfinite(run_steps(batches, 1, False).mean_loss)
        after = loop.state.to_tensors(Cluster().strategy)
        names = [name for name in before if name.startswith(TINY) and "/moving_" not in name]
        assert all(np.array_equal(before[name], after[name]) == overflows for name in names)
        assert after["loss_scale"] == (loss_scale / 2 if overflows else loss_scale)


@pytest.mark.skipif(sys.platform != "linux" or not hardware.has_cpu_feature("avx2"), reason="needs AVX2 on Linux")
@pytest.mark.parametrize("has_avx512", [False, True])
def test_the_cpu_backend_is_selected_and_fused_without_avx512(color_records, tmp_path, monkeypatch, has_avx512):
    has_cpu_feature = hardware.has_cpu_feature
    monkeypatch.setattr(
        hardware, "has_cpu_feature", lambda name: has_avx512 if name == "avx512f" else has_cpu_feature(name)
    )
    loop = trainer.create_loop(make_options(color_records, tmp_path), Cluster(), str(tmp_path))
    pipeline = input_pipeline.InputPipeline(loop.plan.train, loop.plan.card.transform, loop.plan.augmentation, 16, 8, 0)
    batch = next(iter(pipeline.create_dataset(0, tf.distribute.InputContext())))
    step_fn = tf.function(step.build_replica_step(loop.plan, loop.state, pipeline), autograph=False)
    operations = step_fn.get_concrete_function(batch, tf.constant(0.0)).graph.get_operations()
    assert loop.plan.compute.name == "cpu" and not any("FusedBatchNorm" in op.type for op in operations)
    assert any(op.type == "Conv2D" and "block" in op.name for op in operations) == has_avx512


@pytest.mark.slow
def test_accumulation_equals_one_large_batch_where_statistics_are_fixed(color_records, tmp_path):
    run_training(color_records, tmp_path / "start", **SGD)
    settings = SGD | {"checkpoint_path": str(tmp_path / "start"), "trainable_scopes": ".*weights"}
    whole = run_training(color_records, tmp_path / "whole", **settings, batch_size=12)
    assert_close(
        run_training(color_records, tmp_path / "parts", **settings, batch_size=4, accumulation_steps=3), whole, 1e-5
    )


def test_input_wait_counts_a_slow_iterator_and_not_a_slow_first_step(color_records, tmp_path):
    loop = trainer.create_loop(make_options(color_records, tmp_path, backend="tensorflow"), Cluster(), str(tmp_path))
    pipeline = input_pipeline.InputPipeline(loop.plan.train, loop.plan.card.transform, loop.plan.augmentation, 16, 8, 0)
    batches = list(pipeline.create_dataset(0, tf.distribute.InputContext()).take(2))
    run_steps = step.build_step_runner(loop.plan, loop.state, pipeline)
    first = run_steps(iter(batches), 2, False)  # traces the step
    assert first.input_wait_seconds < 0.1 * first.seconds
    assert run_steps((time.sleep(0.25) or batch for batch in batches), 2, False).input_wait_seconds > 0.25


def test_the_step_is_traced_once_and_before_it_waits_for_the_decoded_images(color_records, tmp_path, monkeypatch):
    calls = []
    for owner, name in ((step, "_compute_gradients"), (input_pipeline.InputPipeline, "_get_cached_pixels")):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=function: calls.append(f.__name__) or f(*args))
    run_training(color_records, tmp_path, backend="tensorflow", **SGD)
    assert calls == ["_compute_gradients", "_get_cached_pixels"]
