"""A run, its folds and its exports carry what a later command needs to score them honestly, or are refused."""

import concurrent.futures
import dataclasses
import pathlib
import runpy
import signal

import numpy as np
import pytest

import densenet_slim
from densenet_slim import UserError
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.loop import TrainingLoop
from tests.helpers import exposure
from tests.helpers.data import encode_image, make_noise, write_file
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.layouts import write_lines
from tests.helpers.training import assert_close, read_tensors

FLAGS = {"model_name": "densenet_7_2", "batch_size": 8, "progressive_resizing": False, "max_number_of_steps": 5}
FLAGS |= {"dataset_dir": "images", "train_dir": "run"}


@pytest.fixture
def untraced(monkeypatch):
    exposure.skip_tracing(monkeypatch)


def train_model(**flags):
    return densenet_slim.train_model(**FLAGS | flags)


def write_scans(scans, root="images", patient_count=12):
    """Writes each of `scans` of each patient, and returns the paths."""
    names = {f"{root}/{'ab'[x % 2]}/donor{x}_{scan}.png": (x, scan) for x in range(patient_count) for scan in scans}
    return [write_file(pathlib.Path(name), encode_image(make_noise(seed))) for name, seed in names.items()]


@pytest.mark.parametrize("namespace", [None, "north"])
def test_eval_groups_new_images_as_the_run_did(untraced, namespace):
    write_scans([0])
    train_model(group_pattern=r"donor(\d+)_", group_namespace=namespace, validation_fraction=0.3)
    flags = {"checkpoint_path": "run", "dataset_dir": "images", "report": False}
    held_out_count = densenet_slim.evaluate_model(**flags).count
    write_scans([1, 2])
    assert densenet_slim.evaluate_model(**flags).count == 3 * held_out_count


def test_folds_with_an_interrupted_last_fold_are_refused(untraced, monkeypatch):
    write_scans([0, 1])
    log_metrics = TrainingLoop._log_metrics

    def interrupt_last_fold(loop, *args):
        if loop.train_dir.endswith("fold1"):
            signal.raise_signal(signal.SIGTERM)
        log_metrics(loop, *args)

    monkeypatch.setattr(TrainingLoop, "_log_metrics", interrupt_last_fold)
    assert train_model(num_folds=2, log_every_n_steps=1).interrupted
    with pytest.raises(UserError, match="fold1 was interrupted"):
        densenet_slim.load_model("run")


def test_a_directory_with_only_the_best_checkpoint_of_another_run_is_refused(untraced):
    write_scans([0]), write_scans([1], "others")
    train_model()
    for path in [*pathlib.Path("run").glob("model.ckpt*"), pathlib.Path("run/checkpoint")]:  # as after an early kill
        path.unlink()
    with pytest.raises(UserError, match="cannot resume.*its data set"):
        train_model(dataset_dir="others", validation_fraction=0)


def test_fine_tuning_refuses_to_validate_without_the_list_of_trained_images(untraced):
    write_scans([0])
    train_model(validation_fraction=0)
    next(pathlib.Path("run").glob("training-set-*")).unlink()
    with pytest.raises(UserError, match="--assume_unseen_data"):
        train_model(checkpoint_path="run", train_dir="tuned")


def test_a_checkpoint_between_validations_does_not_drop_the_operating_point(untraced):
    write_scans(range(6))
    flags = {"target_sensitivity": 0.9, "positive_class": "a", "validation_fraction": 0.5}
    train_model(save_interval_secs=1e-9, **flags)
    with pytest.raises(UserError, match="lacks the run's operating point"):
        densenet_slim.load_model("run/model.ckpt-4")


@pytest.mark.slow
def test_an_export_is_scored_on_its_validation_data_with_cross_fitted_thresholds(untraced):
    random = np.random.default_rng(0)
    rows = (f"{path},{random.integers(2)},{random.integers(2)}" for path in write_scans(range(10)))
    table = write_lines(pathlib.Path("labels.csv"), "path,x,y", *rows)
    train_model(dataset_dir=table, validation_fraction=0.7)
    densenet_slim.export_model(checkpoint_path="run", output_file="model.onnx")
    run, export = (
        densenet_slim.evaluate_model(checkpoint_path=path, dataset_dir=table, report=False).metrics
        for path in ("run", "model.onnx")
    )
    assert export["macro_f1"] == run["macro_f1"]
    assert export["thresholds_cross_fitted"] and not export["thresholds_fitted_on_data"]


@pytest.mark.parametrize("flags", [{}, {"class_balance": True}])
def test_a_rare_class_never_selects_a_constant_model_over_a_useful_one(untraced, monkeypatch, flags):
    from densenet_slim.training import validation

    for index in range(60):
        name = f"images/{('train', 'validation')[index // 30]}/{'good' if index % 10 else 'defect'}/{index}.png"
        write_file(pathlib.Path(name), encode_image(make_noise(index)))

    def validate(validator):
        """The second validation finds every defect, with 5 false alarms. The others predict `good` throughout."""
        labels = validator._examples.get_labels()
        is_flagged = ((labels == 0) | (np.cumsum(labels) <= 5)) & (validator._state.step.numpy() == 10)
        return validation.score_logits(validator._plan, validator._examples, [np.eye(2)[1 - is_flagged]])

    monkeypatch.setattr(validation.Validator, "run", validate)
    result = train_model(max_number_of_steps=40, early_stopping_patience=2, **flags)
    assert (result.best_step, result.step) == (10, 20)
    assert train_model(train_dir="plain", max_number_of_steps=10, selection_metric="accuracy").best_step == 5


@pytest.mark.parametrize(("flags", "expected_step"), [({}, 10), ({"selection_metric": "balanced_accuracy"}, 5)])
def test_a_later_checkpoint_wins_within_a_standard_error(untraced, monkeypatch, flags, expected_step):
    from densenet_slim.training import validation

    for index in range(80):
        name = f"images/{('train', 'validation')[index // 40]}/{'good' if index % 10 else 'defect'}/{index}.png"
        write_file(pathlib.Path(name), encode_image(make_noise(index)))

    def validate(validator):
        """The validations have balanced accuracies of 0.875, 0.861 and 0.556, with standard errors of about 0.13."""
        labels = validator._examples.get_labels()
        found_count, alarm_count = {5: (3, 0), 10: (3, 1), 15: (1, 5)}[int(validator._state.step.numpy())]
        is_flagged = np.where(labels == 0, np.cumsum(labels == 0) <= found_count, np.cumsum(labels) <= alarm_count)
        return validation.score_logits(validator._plan, validator._examples, [np.eye(2)[1 - is_flagged]])

    monkeypatch.setattr(validation.Validator, "run", validate)
    assert train_model(max_number_of_steps=15, **flags).best_step == expected_step


def test_a_flag_that_is_only_declared_is_stored_and_checked_on_resume(untraced, monkeypatch):
    from densenet_slim.training import trainer
    from densenet_slim.training.run_directory import run_comparison
    from densenet_slim.utils.settings import define

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class ExtendedOptions(TrainOptions):
        new_flag: float = define(1.0, "A flag that only this line knows.")

    # That module reads the fields when it is imported, so it is executed again with the new one.
    monkeypatch.setattr("densenet_slim.training.config.options.TrainOptions", ExtendedOptions)
    module = runpy.run_path(run_comparison.__file__)
    monkeypatch.setattr(run_comparison, "check_same_run", module["check_same_run"])
    write_scans([0])
    trainer.train_model(ExtendedOptions(new_flag=2, **FLAGS))
    assert "--new_flag=2.0" in pathlib.Path("run/flags.txt").read_text()
    with pytest.raises(UserError, match="its --new_flag is 2.0, and this command's is 3.0"):
        trainer.train_model(ExtendedOptions(new_flag=3, **FLAGS))


@pytest.mark.slow
def test_threads_train_and_load_at_once():
    write_scans([0])
    densenet_slim.convert_dataset(source="images", dataset_dir="data", validation_fraction=0)
    flags = {"dataset_dir": "data", "max_number_of_steps": 1, "validation_fraction": 0, "optimizer": "sgd"}

    def train_and_load(name):
        train_model(train_dir=name, model_name="densenet_7_3", augment=False, **flags)
        return densenet_slim.load_model(name).predict("images/a/donor0_0.png").logits

    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        np.testing.assert_array_equal(*executor.map(train_and_load, ["first", "second"]))
    assert_close(read_tensors("first"), read_tensors("second"))
