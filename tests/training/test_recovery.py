"""Each fault gets its message, and the last checkpoint still opens."""

import functools
import json
import logging
import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.checkpoints import loading, storage
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.inference.options import PredictOptions
from densenet_slim.inference.predictor import open_predictor
from densenet_slim.training import step
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from tests.helpers.data import run_convert
from tests.helpers.training import (
    ROOT,
    TINY,
    assert_close,
    fork_training,
    make_images,
    read_metrics,
    read_tensors,
    run_training,
    start_training,
    wait_for_exit,
    wait_for_output,
)

SETTINGS = {"num_epochs": 4, "moving_average_decay": 0.9, "dropout_keep_prob": 0.9}


def load_step(directory):
    return loading.load_checkpoint(str(directory), LoadOptions()).step


@pytest.fixture(scope="module")
def original_paused_dir(color_records, tmp_path_factory):
    directory = tmp_path_factory.mktemp("paused")
    for last in (5, 10):
        run_training(color_records, directory, max_number_of_steps=last, **SETTINGS)
    return directory


@pytest.fixture
def paused_dir(original_paused_dir, tmp_path):
    """A run of 24 steps with checkpoints at 5 and 10, moved to another directory."""
    return shutil.copytree(original_paused_dir, tmp_path / "run")


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(color_records, paused_dir, tmp_path):
    assert_close(
        run_training(color_records, paused_dir, **SETTINGS),
        run_training(color_records, tmp_path / "uninterrupted", **SETTINGS),
    )
    assert run_training(color_records, paused_dir, **SETTINGS)["global_step"] == 24
    steps = [row["step"] for row in read_metrics(paused_dir)]
    assert steps == sorted(set(steps))


@pytest.mark.parametrize("suffix", [".data-00000-of-00001", ".index", ".json"])
@pytest.mark.slow
def test_a_corrupt_checkpoint_falls_back_with_a_warning(color_records, paused_dir, suffix, caplog):
    path = paused_dir / f"model.ckpt-10{suffix}"
    path.write_bytes(path.read_bytes()[:300])
    assert load_step(paused_dir) == 5
    with caplog.at_level(logging.INFO, "absl"):
        assert run_training(color_records, paused_dir, max_number_of_steps=7, **SETTINGS)["global_step"] == 7
    assert "corrupt" in caplog.text and f"falling back to {paused_dir}/model.ckpt-5" in caplog.text
    assert load_step(paused_dir) == 7


def test_a_checkpoint_that_lost_its_card_is_not_taken_for_slims(paused_dir):
    (paused_dir / "model.ckpt-10.json").unlink()
    assert load_step(paused_dir) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_name": "densenet_bc_16_4"}, f"its network is {TINY}, and this command's is densenet_bc_16_4"),
        ({"train_image_size": 24}, "its image size is 16, and this command's is 24"),
        ({"batch_size": 4}, "its global batch is 8, and this command's is 4"),
        ({"recipe": "slim"}, "its recipe is fast, and this command's is slim"),
        ({"dataset_dir": None}, "its data set is .* and this command's is"),
    ],
)
@pytest.mark.slow
def test_another_run_is_rejected(color_records, paused_dir, tmp_path, changes, message):
    data, changes = color_records, dict(changes)
    if changes.pop("dataset_dir", True) is None:
        data = run_convert(make_images(tmp_path / "images", seed=1), tmp_path / "other", fraction=0)
    with pytest.raises(UserError, match=message):
        run_training(data, paused_dir, **SETTINGS, **changes)
    assert load_step(paused_dir) == 10


@pytest.mark.slow
def test_a_loss_that_turns_nan_is_not_saved(color_records, tmp_path):
    run_training(color_records, tmp_path, recipe="slim", max_number_of_steps=10)
    with pytest.raises(UserError, match="turned NaN or infinite at step 1.. The checkpoint of step 10 is intact"):
        run_training(color_records, tmp_path, learning_rate=1e38, max_number_of_steps=24)
    assert load_step(tmp_path) == 10


def test_a_batch_too_large_is_rejected_at_once(color_records, tmp_path):
    with pytest.raises(UserError, match=r"out of memory: .* Try --batch_size=\d+ .*, or --memory_efficient"):
        run_training(color_records, tmp_path, batch_size=100_000, train_image_size=1024)


@pytest.mark.slow
def test_a_device_out_of_memory(color_records, paused_dir, monkeypatch):
    monkeypatch.setattr(step, "build_step_runner", lambda *_: lambda *_: tf.zeros([1 << 50]))
    with pytest.raises(UserError, match="out of memory: .* Try --batch_size=4 --accumulation_steps=2, or --memory_eff"):
        run_training(color_records, paused_dir, **SETTINGS)
    assert load_step(paused_dir) == 10


@pytest.mark.parametrize("name", ["model.ckpt-24.json", "checkpoint"])
@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(color_records, paused_dir, name, monkeypatch):
    write_bytes = files.write_bytes
    monkeypatch.setattr(
        files, "write_bytes", lambda path, data: write_bytes("/dev/full" if path.endswith(name) else path, data)
    )
    with pytest.raises(
        UserError, match="cannot save .*model.ckpt-24: the disk is full. Earlier checkpoints are intact"
    ):
        run_training(color_records, paused_dir, **SETTINGS)
    assert load_step(paused_dir) == 10 and not (paused_dir / ".saving").exists()


@pytest.mark.slow
def test_a_write_that_fails_among_the_tensors(color_records, paused_dir):
    limit_file_size = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    flags = SETTINGS | {"backend": "tensorflow"}  # Numba's cache is a file too
    output = wait_for_exit(fork_training(color_records, paused_dir, None, limit_file_size, **flags), 1)
    assert "error: cannot save" in output and load_step(paused_dir) == 10


def test_a_corrupt_record_is_named(color_records, paused_dir, tmp_path):
    data = shutil.copytree(color_records, tmp_path / "data")
    shard = next(data.glob("*.tfrecord"))
    shard.write_bytes(shard.read_bytes()[:2000] + b"????" + shard.read_bytes()[2004:])
    with pytest.raises(UserError, match=f"{shard.name}.*record"):
        run_training(data, paused_dir, **SETTINGS)
    assert load_step(paused_dir) == 10


@pytest.mark.parametrize(("signal_number", "start"), [(signal.SIGTERM, fork_training), (signal.SIGINT, start_training)])
@pytest.mark.slow
def test_a_signal_saves_and_a_second_trainer_is_rejected(color_records, tmp_path, signal_number, start):
    process = start(color_records, tmp_path, recipe="slim", backend="tensorflow")
    try:
        assert wait_for_output(process, "global step 10: loss = ").startswith(
            TINY
        )  # nothing of TensorFlow's comes first
        with pytest.raises(UserError, match="another trainer is using"):
            run_training(color_records, tmp_path, recipe="slim")
    finally:
        process.send_signal(signal_number)
        output = wait_for_exit(process, 128 + signal_number)
    assert f"Stopped and saved at step {load_step(tmp_path)}." in output


@pytest.mark.slow
def test_ten_kills_change_nothing(color_records, tmp_path):
    """Every other kill waits for a save to be under way."""
    flags = SETTINGS | {"num_epochs": 25, "validation_fraction": 0.1, "validate_every_epochs": 5}
    generator, directory, kills_during_save = random.Random(0), tmp_path / "killed", 0
    for kill in range(10):
        process = fork_training(color_records, directory, save_interval_secs=1e-6, log_every_n_steps=1, **flags)
        for _ in range(generator.randint(3, 8)):  # at most 80 of about 120 steps
            wait_for_output(process, "global step")
        while kill % 2 and not (directory / ".saving").exists() and process.poll() is None:
            pass
        time.sleep(generator.uniform(0, 0.004))
        process.kill()
        wait_for_exit(process, -signal.SIGKILL)
        kills_during_save += (directory / ".saving").exists()
    assert kills_during_save and load_step(directory) > 0
    wait_for_exit(fork_training(color_records, directory, **flags))
    wait_for_exit(fork_training(color_records, tmp_path / "uninterrupted", **flags))
    for part in (".", storage.BEST_DIRECTORY):
        assert_close(read_tensors(directory / part), read_tensors(tmp_path / "uninterrupted" / part))


@pytest.mark.slow
def test_a_directory_that_slim_wrote_is_resumed(color_records, tmp_path):
    flags = {"recipe": "slim", "train_image_size": 16}
    halfway = run_training(color_records, tmp_path / "ours", max_number_of_steps=4, **flags)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = {name: tf.Variable(value) for name, value in halfway.items() if name.startswith((TINY, "global"))}
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver(variables).save(session, str(tmp_path / "slims" / "model.ckpt"), 4)
    assert_close(
        *(run_training(color_records, tmp_path / name, max_number_of_steps=8, **flags) for name in ("slims", "ours"))
    )


@pytest.mark.slow
def test_format_version_1_opens_and_resumes(tmp_path):
    directory = shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", tmp_path / "run")
    stored = np.load(directory / "answers.npz")
    np.testing.assert_allclose(
        open_predictor(PredictOptions(str(directory))).compute_logits(stored["pixels"]), stored["logits"], atol=1e-4
    )
    flags = {"dataset_name": "cifar10", "num_epochs": 2, "batch_size": 2, "moving_average_decay": 0.9}
    assert run_training(directory / "records", directory, **flags)["global_step"] == 6


@pytest.mark.parametrize("fixture", ["checkpoint-v1", "released-runs/v2/run"])
def test_a_card_has_every_key_of_the_released_formats(paused_dir, fixture):
    def list_keys(value, prefix=""):
        items = value.items() if isinstance(value, dict) else ()
        return {path for key, item in items for path in (prefix + key, *list_keys(item, f"{prefix}{key}."))}

    released = json.loads(next((ROOT / "tests/fixtures" / fixture).glob("model*.json")).read_text())
    written = json.loads((paused_dir / "model.ckpt-10.json").read_text())
    assert list_keys(released) - {"run.progress.thresholds"} <= list_keys(written)


def test_a_newer_format_is_rejected(paused_dir):
    path = paused_dir / "model.ckpt-10.json"
    path.write_text(path.read_text().replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(UserError, match="format version 4"):
        load_step(paused_dir)


@pytest.mark.slow
def test_the_directory_may_be_a_url(color_records, tmp_path):
    directory = f"file://{tmp_path}"
    run_training(color_records, directory, max_number_of_steps=5, **SETTINGS)
    assert run_training(color_records, directory, **SETTINGS)["global_step"] == load_step(directory) == 24
