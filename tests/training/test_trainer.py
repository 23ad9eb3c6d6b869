"""`train_model` as a library function."""

import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

from densenet_slim.training.run_directory import reporting
from densenet_slim.training.trainer import train_model
from densenet_slim.utils.errors import UserError
from tests.helpers.training import create_plan, make_options, read_metrics


def get_process_state():
    return (
        [signal.getsignal(index) for index in (signal.SIGINT, signal.SIGTERM)],
        tf.config.threading.get_inter_op_parallelism_threads(),
        tf.config.list_logical_devices(),
        tf.compat.v1.get_seed(1),  # the global seed; with None, it would draw an op seed
        list(logging.root.handlers),
    )


@pytest.mark.slow
def test_an_interrupted_run_resumes_on_another_thread(color_records, tmp_path, monkeypatch):
    settings = make_options(color_records, tmp_path, num_epochs=3, validation_fraction=0.25)
    monkeypatch.setattr(logging.root, "handlers", [])
    before = get_process_state()
    with monkeypatch.context() as patch:
        signals = [signal.SIGINT]
        patch.setattr(reporting.Reporter, "advance", lambda *_: signals and signal.raise_signal(signals.pop()))
        first = train_model(settings)
    assert (first.interrupted, first.signal_number, first.step, first.best_step) == (True, signal.SIGINT, 2, None)
    assert first.checkpoint_path == f"{tmp_path}/model.ckpt-2"

    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(train_model, settings).result()
    assert (result.train_dir, result.step, result.interrupted, result.stopped_early) == (
        str(tmp_path),
        round(3 * len(create_plan(color_records, validation_fraction=0.25).train) / 8),
        False,
        False,
    )
    assert result.best_checkpoint_path == f"{tmp_path}/best/model.ckpt-{result.best_step}"
    (best_row,) = (row for row in read_metrics(tmp_path) if row["step"] == result.best_step)
    assert result.best_metrics == {name: best_row[name] for name in ("validation_loss", "validation_accuracy")}
    assert train_model(settings) == result
    assert get_process_state() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_clones": 2, "clone_on_cpu": True}, "needs 2 logical CPUs"),
        ({"recipe": "quick"}, "--recipe='quick' is not"),
        ({"optimizer": "lion"}, "--optimizer='lion' is not"),
    ],
)
def test_invalid_options_raise(color_records, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train_model(make_options(color_records, tmp_path, **settings))


def test_a_graph_context_is_rejected(color_records, tmp_path):
    with tf.Graph().as_default(), pytest.raises(UserError, match="needs eager execution"):
        train_model(make_options(color_records, tmp_path))
