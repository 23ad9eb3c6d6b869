import functools
import json
import os
import signal
import socket

import numpy as np
import pytest

import densenet_slim
from densenet_slim.training import distribution, trainer
from densenet_slim.utils.errors import UserError
from tests.helpers.forked_command import ForkedCommand
from tests.helpers.training import (
    assert_close,
    create_plan,
    fork_training,
    make_options,
    read_metrics,
    read_tensors,
    run_training,
    save_initial_weights,
    start_training,
    wait_for_exit,
    wait_for_output,
)

SGD = {"recipe": "paper", "learning_rate": 0.02, "max_number_of_steps": 20, "validation_fraction": 0.15}


@pytest.fixture(scope="module")
def smooth_flags(color_records, tmp_path_factory):
    """SGD from initial weights that keep the input of every ReLU far from 0, above it or below it.

    From random weights, about one step in twenty has an input within rounding error of 0. Two correct implementations
    then differ in that unit's whole gradient, which is some 1e-4 in the momentum.
    """
    plan = create_plan(color_records, **SGD)
    weights = dict(plan.variables.initial_values)
    for name, value in weights.items():
        if name.endswith("/gamma"):
            weights[name] = value / 10
        elif name.endswith("/beta"):
            weights[name] = np.resize(np.float32([1, 1, 1, -1]), value.shape)
    prefix = save_initial_weights(plan, tmp_path_factory.mktemp("smooth"), 0, weights)
    return SGD | {"checkpoint_path": prefix, "learning_rate": 0.002}


@pytest.mark.slow
def test_two_replicas_with_synchronized_statistics_match_one(color_records, smooth_flags, tmp_path):
    flags = {"num_clones": 2, "clone_on_cpu": True, "sync_batch_norm": True, "batch_size": 4}
    assert "Global batch: 8 (4 x 2 replicas" in wait_for_exit(
        fork_training(color_records, tmp_path / "two", **flags, **smooth_flags)
    )
    assert_close(read_tensors(tmp_path / "two"), run_training(color_records, tmp_path / "one", **smooth_flags), 1e-4)
    for key in ("validation_loss", "validation_accuracy", "epoch"):  # of 7 images, which two replicas cannot halve
        assert read_metrics(tmp_path / "two")[-1][key] == pytest.approx(
            read_metrics(tmp_path / "one")[-1][key], abs=1e-4
        )


@pytest.fixture(scope="module")
def accumulated_tensors(color_records, smooth_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("accumulated")
    return run_training(color_records, directory, batch_size=4, accumulation_steps=2, **smooth_flags)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.slow
def test_two_clones_equal_two_accumulated_passes(color_records, smooth_flags, accumulated_tensors, tmp_path, xla):
    flags = {"num_clones": 2, "clone_on_cpu": True, "batch_size": 4, "xla": xla}
    wait_for_exit(fork_training(color_records, tmp_path, **flags, **smooth_flags))
    assert_close(read_tensors(tmp_path), accumulated_tensors, 1e-4)


def create_worker_environments():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}})} for n in (0, 1)]


def run_worker(options, state_path):
    distribution.configure_process(options)
    cluster = distribution.create_cluster(options)
    loop = trainer.create_loop(options, cluster, options.train_dir)
    loop.run()
    np.savez(state_path, **loop.state.to_tensors(cluster.strategy))
    cluster.all_gather(0)


@pytest.mark.slow
def test_two_workers_end_equal_and_as_one_process_would(color_records, tmp_path):
    workers = []
    for index, env in enumerate(create_worker_environments()):
        directory = tmp_path / f"directory{index}"
        directory.mkdir()
        options = make_options(color_records, directory, batch_size=4, **SGD)
        train = functools.partial(run_worker, options, tmp_path / f"{index}.npz")
        workers.append(ForkedCommand([], os.environ | env, train))
    for worker in workers:
        wait_for_exit(worker)
    assert_close(dict(np.load(tmp_path / "0.npz")), dict(np.load(tmp_path / "1.npz")))
    assert not list((tmp_path / "directory1").iterdir())
    assert_close(
        read_tensors(tmp_path / "directory0"),
        run_training(color_records, tmp_path / "one", batch_size=4, accumulation_steps=2, **SGD),
        1e-4,
    )
    assert read_metrics(tmp_path / "directory0")[-1]["validation_loss"] == pytest.approx(
        read_metrics(tmp_path / "one")[-1]["validation_loss"], 1e-3
    )


@pytest.mark.slow
def test_workers_stop_together_and_finish_after_one_is_killed(color_records, tmp_path):
    def start_workers(last, start_chief=fork_training):
        flags = {"recipe": "slim", "save_interval_secs": 0.1, "max_number_of_steps": last, "backend": "tensorflow"}
        launchers = zip((start_chief, fork_training), create_worker_environments(), strict=True)
        return [start(color_records, tmp_path, env, **flags) for start, env in launchers]

    chief, other = start_workers(10**6)
    wait_for_output(other, "global step 20:")
    other.send_signal(signal.SIGTERM)
    assert all("Stopped and saved" in wait_for_exit(worker, 143) for worker in (chief, other))
    stopped_at = read_tensors(tmp_path)["global_step"]

    chief, other = start_workers(10**6, start_training)  # the interpreter's shutdown must not wait for a lost worker
    wait_for_output(chief, f"global step {stopped_at // 10 * 10 + 50}:")
    other.kill()
    wait_for_exit(other, -signal.SIGKILL)
    assert "error: lost a worker" in wait_for_exit(chief, 1)

    last = read_tensors(tmp_path)["global_step"] + 10
    assert all("Resuming from" in wait_for_exit(worker) for worker in start_workers(last))
    assert read_tensors(tmp_path)["global_step"] == last > stopped_at + 10


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("worker:2222", "TF_CONFIG must look like"),
        ('{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}', "TF_CONFIG must look like"),
        ('{"cluster": {"ps": ["a:1"]}, "task": {"type": "ps", "index": 0}}', "list every machine under 'worker'"),
    ],
)
def test_a_bad_tf_config(monkeypatch, config, message):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(UserError, match=message):
        distribution.create_cluster(make_options("unused", "unused"))


@pytest.mark.parametrize("flag", ["num_ps_tasks", "worker_replicas", "task", "master"])
def test_parameter_server_flags_are_rejected(flag):
    with pytest.raises(UserError, match="describe the workers in TF_CONFIG"):
        densenet_slim.train_model(**{flag: "2"})


def test_a_parameter_server_flag_ends_the_command():
    assert "describe the workers in TF_CONFIG" in wait_for_exit(start_training("none", "none", num_ps_tasks=2), 1)
