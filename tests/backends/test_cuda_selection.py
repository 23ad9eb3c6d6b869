"""The choice between the GPU's paths, with the CPU and stand-in backends in the GPU's place."""

import dataclasses

import pytest
import tensorflow as tf

from densenet_slim.backends.cuda import selection, trial
from densenet_slim.backends.cuda.backend import CudaBackend
from densenet_slim.backends.gpu_costs import Workload
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.nets.specs import DENSENET121, SlimSpec, get_spec
from densenet_slim.training.config import planning
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.run_directory import resuming
from densenet_slim.training.trainer import create_loop, train_model
from densenet_slim.utils import gpu
from densenet_slim.utils.errors import UserError
from tests.helpers import stand_in_backends as stand_ins
from tests.helpers import triton_interpreter
from tests.helpers.caches import create_cache
from tests.helpers.training import make_options, run_training

SPEC = dataclasses.replace(get_spec("densenet_7_12"), blocks=(1, 2))
PASSES = (trial.Pass((4, 8, 8, 3), is_training=True),)
WORKLOAD = Workload(10, 10**6, 10**5, is_training=True)


@pytest.fixture(autouse=True)
def fake_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "get_compute_capability", lambda: 90)
    monkeypatch.setenv("XDG_CACHE_HOME", str(create_cache(tmp_path / "cache")))


def create_gpu_cluster():
    return Cluster(tf.distribute.OneDeviceStrategy("CPU:0"), on_gpu=True)


def select_backend(name="auto"):
    return selection.select_cuda_backend(name, SPEC, tf.float16, WORKLOAD, PASSES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        (stand_ins.WrongOutput(), "the output of block2/layer1 has a relative error of 0.1"),
        (stand_ins.WrongGradient(), "the gradient of densenet_7_12/block2/layer1/x2/Conv/weights has a relative"),
        (stand_ins.Unrepeatable(), "the output of block2/layer1 differs between two runs"),
        (stand_ins.Slow(), "ms with xla"),
    ],
)
def test_the_trial_names_the_fault(candidate, reason):
    assert reason in trial.find_failure(trial.Trial(SPEC, "float16", PASSES, (), candidate, XlaBackend()))


@pytest.mark.slow
def test_the_real_kernels_are_accurate_enough_for_the_trial():
    case = trial.Trial(SPEC, "float16", PASSES, (), CudaBackend(90, triton_interpreter.call_program), None)
    results = trial.build_pass(case, PASSES[0], case.candidate, "float16", jit_compile=False)()
    assert trial._find_inaccuracy(case, PASSES[0], results) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidate", "reason"),
    [(stand_ins.WrongOutput(), "relative error"), (stand_ins.Crashing(), "crashed"), (stand_ins.Hanging(), "finish")],
)
def test_after_a_failed_trial_the_run_finishes_on_xla(candidate, reason, color_records, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(selection, "create_backends", lambda: (candidate, XlaBackend()))
    monkeypatch.setattr(selection, "TRIAL_TIMEOUT_SECONDS", 2 if reason == "finish" else 300)
    settings = {"precision": "float16", "xla": True, "model_name": "densenet_7_12", "optimizer": "nesterov"}
    options = make_options(color_records, tmp_path / "run", max_number_of_steps=2, **settings)
    with caplog.at_level("INFO", "absl"):
        if reason == "crashed":
            assert train_model(options, create_gpu_cluster()).step == 2
        else:  # the plan, and so the steps, would be the same
            create_loop(options, create_gpu_cluster(), options.train_dir)
    [line] = [message for message in caplog.messages if message.startswith("Using the xla backend, because")]
    assert reason in line and "\n" not in line and "XLA, xla backend" in caplog.text
    monkeypatch.delattr(selection, "_run_trial")
    assert planning.create_plan(options, create_gpu_cluster(), None, None).compute.name == "xla"


@pytest.mark.slow
def test_a_right_and_faster_backend_is_selected_with_one_trial_for_each_gpu(monkeypatch):
    monkeypatch.setattr(selection, "create_backends", lambda: (XlaBackend(), stand_ins.Slow()))
    assert select_backend() == XlaBackend()
    monkeypatch.setattr(selection, "_run_trial", lambda _: ("a second trial", True))
    assert select_backend() == XlaBackend() and select_backend("xla") is None
    monkeypatch.setattr(gpu, "describe_devices", lambda: "another driver")
    assert select_backend() is None
    with pytest.raises(UserError, match=r"--backend=cuda failed its trial \(a second trial\)"):
        select_backend("cuda")


def test_a_trial_that_runs_out_of_memory_is_repeated(monkeypatch):
    outcomes = iter([("it ran out of memory", False), (None, True)])
    monkeypatch.setattr(selection, "_run_trial", lambda _: next(outcomes))
    assert [select_backend(), select_backend()] == [None, CudaBackend(90)]


@pytest.mark.parametrize(
    ("spec", "dtype", "changes", "conflict", "reason"),
    [
        (DENSENET121, tf.float32, {}, None, "--precision=float32"),
        (SlimSpec("lenet", 28), tf.bfloat16, {}, None, "not a DenseNet"),
        (DENSENET121, tf.bfloat16, {"max_size": 2**31}, None, "a batch this large"),
        (DENSENET121, tf.bfloat16, {}, "dropout", "dropout"),
    ],
)
def test_what_cuda_does_not_cover_takes_xla(spec, dtype, changes, conflict, reason):
    arguments = spec, dtype, dataclasses.replace(WORKLOAD, **changes), PASSES, (), conflict
    assert selection.select_cuda_backend("auto", *arguments) is None
    with pytest.raises(UserError, match=reason):
        selection.select_cuda_backend("cuda", *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "batch_size", "name", "is_resized"),
    [(70, 32, "tensorflow", False), (5000, 32, "xla", False), (50_000, 128, "xla", True)],
)
def test_a_gpu_compiles_and_resizes_only_in_a_run_that_is_long_enough(
    color_records, steps, batch_size, name, is_resized
):
    settings = {"model_name": "densenet121", "train_image_size": 224, "batch_size": batch_size}
    options = make_options(color_records, "unused", max_number_of_steps=steps, **settings)
    plan = planning.create_plan(options, create_gpu_cluster(), None, None)
    assert (plan.compute.name, bool(plan.resizing_stages)) == (name, is_resized)


@pytest.mark.slow
def test_a_run_keeps_its_resizing_on_other_hardware(color_records, tmp_path):
    settings = {"num_epochs": 60, "train_image_size": 32, "max_number_of_steps": 1}
    run_training(color_records, tmp_path, **settings)
    options, restored = (
        make_options(color_records, tmp_path, **settings),
        resuming.read_latest_checkpoint(str(tmp_path)),
    )
    assert planning.create_plan(options, create_gpu_cluster(), None, restored).resizing_stages
    assert not planning.create_plan(options, create_gpu_cluster(), None, None).resizing_stages
