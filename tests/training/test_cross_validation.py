"""--num_folds, and the flags.txt that replays a run."""

import csv
import dataclasses
import json
import signal

import numpy as np
import pytest

import densenet_slim
from densenet_slim import tasks
from densenet_slim.checkpoints import loading, storage, training_set
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.cli import app
from densenet_slim.data.identity import hash_group
from densenet_slim.training import trainer
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.inputs import folds
from densenet_slim.training.run_directory import flag_file
from densenet_slim.utils.errors import UserError
from tests.helpers.data import encode_image, make_noise, write_file
from tests.helpers.training import (
    TINY,
    assert_close,
    create_plan,
    fork_script,
    fork_training,
    make_options,
    read_card,
    read_tensors,
    save_initial_weights,
    wait_for_exit,
    wait_for_output,
)

FLAGS = {"model_name": TINY, "batch_size": 8, "precision": "float32", "validation_fraction": 0.25}
FLAGS |= {"num_folds": 3, "max_number_of_steps": 40, "validate_every_epochs": 4, "backend": "tensorflow"}


@pytest.fixture(scope="module")
def patient_table(tmp_path_factory):
    """90 images, named <patient>_<index>.png, of 30 patients."""
    directory, lines = tmp_path_factory.mktemp("patients"), ["path,label,patient_id"]
    for index in range(90):
        patient, label = index // 3, index // 3 % 2
        pixels = make_noise(index) // 2 + np.uint8([30 * label, 0, 0])
        write_file(directory / f"p{patient}_{index}.png", encode_image(pixels))
        lines.append(f"p{patient}_{index}.png,{['cancer', 'normal'][label]},p{patient}")
    write_file(directory / "labels.csv", "\n".join(lines).encode())
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def resumed_result(patient_table, tmp_path_factory):
    """A 3-fold run whose command was killed during its second fold, resumed through the API."""
    directory = tmp_path_factory.mktemp("folds")
    process = fork_training(patient_table, directory, save_interval_secs=0.001, **FLAGS)
    wait_for_output(process, "Fold 1 ")
    wait_for_output(process, "global step 10:")
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)
    assert 0 < read_tensors(directory / "fold1")["global_step"] < 40 and not (directory / "fold2").exists()
    modified_time = (directory / "fold0/model.ckpt-40.index").stat().st_mtime_ns
    result = densenet_slim.train_model(dataset_dir=patient_table, train_dir=directory, **FLAGS)
    assert (directory / "fold0/model.ckpt-40.index").stat().st_mtime_ns == modified_time
    return result


@pytest.mark.slow
def test_each_image_is_predicted_once_by_a_model_that_never_saw_its_group(patient_table, resumed_result):
    with open(resumed_result.cross_validation.predictions_path) as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["path"] for row in rows) == sorted(path.name for path in patient_table.parent.glob("*.png"))
    groups = np.array([hash_group(row["path"].split("_")[0]) for row in rows], np.uint64)
    accuracies = []
    for index, fold in enumerate(resumed_result.cross_validation.folds):
        is_held_out = np.array([row["fold"] == str(index) for row in rows])
        assert (
            training_set.read_training_set(fold.checkpoint_path, storage.read_card(fold.checkpoint_path)).contains(
                groups, groups
            )
            == ~is_held_out
        ).all()
        plan = create_plan(patient_table, fold_index=index, **FLAGS)
        assert plan.validation_fingerprint == read_card(fold.train_dir).run["settings"]["validation"]
        assert not np.isin([*plan.train.get_hashes()[1], *plan.validation.get_hashes()[1]], groups[is_held_out]).any()
        assert read_card(fold.train_dir).run["fold"] == {"index": index, "count": 3}
        fold_rows = [row for row in rows if row["fold"] == str(index)]
        assert sum(row["true_label"] == "cancer" for row in fold_rows) == 15 == len(fold_rows) / 2
        prediction = densenet_slim.load_model(fold.train_dir).predict([patient_table.parent / fold_rows[0]["path"]])
        assert float(fold_rows[0]["probability:cancer"]) == pytest.approx(prediction.probabilities[0, 0], abs=1e-4)
        accuracies.append(np.mean([row["label"] == row["true_label"] for row in fold_rows]))
    with open(f"{resumed_result.train_dir}/cross_validation.json") as file:
        document = json.load(file)
    assert document["mean"] == resumed_result.cross_validation.mean_metrics and resumed_result.step == 120
    assert document["mean"]["accuracy"] == pytest.approx(np.mean(accuracies))
    assert document["standard_deviation"]["accuracy"] == pytest.approx(np.std(accuracies, ddof=1))


@pytest.mark.slow
def test_the_flags_of_a_killed_fold_replay_its_weights(resumed_result, tmp_path):
    directory = resumed_result.train_dir
    wait_for_exit(fork_script("train_image_classifier.py", train_dir=tmp_path, flagfile=f"{directory}/fold1/flags.txt"))
    assert_close(read_tensors(tmp_path), read_tensors(f"{directory}/fold1"))
    with open(f"{directory}/flags.txt") as file:
        assert [line for line in file if "fold" in line.partition("=")[0]] == ["--num_folds=3\n"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_folds": 4}, "its --num_folds is 3, and this command's is 4"),
        ({"num_folds": None}, "holds the folds of a cross-validation"),
        ({"fold_index": 3}, "--fold_index=3 must be below --num_folds"),
        ({"train_dir": "{directory}/fold0"}, "holds a run without folds"),
        ({"train_dir": "{new}", "checkpoint_path": "{directory}/fold0"}, "trained on 60 of the images or their groups"),
        ({"train_dir": "{new}", "num_folds": 31}, "the data has 30 groups"),
    ],
)
def test_a_conflicting_command_is_rejected(patient_table, resumed_result, tmp_path, changes, message):
    flags = FLAGS | {"dataset_dir": patient_table, "train_dir": "{directory}"} | changes
    paths = {"directory": resumed_result.train_dir, "new": tmp_path}
    with pytest.raises(UserError, match=message):
        densenet_slim.train_model(**{key: x.format(**paths) if isinstance(x, str) else x for key, x in flags.items()})


@pytest.mark.parametrize("seed", range(6))
def test_folds_are_stratified_and_keep_groups_and_duplicates_together(seed):
    generator, fold_count = np.random.default_rng(seed), 2 + seed
    groups = generator.integers(0, 400, 1000).astype(np.uint64) * (generator.random(1000) < 0.7)
    contents = generator.integers(1, 20_000, 1000).astype(np.uint64)
    labels = generator.choice(3, 1000, p=[0.8, 0.17, 0.03]) if seed % 2 else generator.random((1000, 2)) < [0.4, 0.03]
    indices = folds.assign_folds(
        tasks.create_task([], "multi" if labels.ndim == 2 else None), labels, contents, groups, fold_count
    )
    for hashes in (contents, groups):
        assert len(set(zip(hashes[hashes > 0], indices[hashes > 0], strict=True))) == len(set(hashes[hashes > 0]))
    one_hot = np.eye(3)[labels] if labels.ndim == 1 else labels
    counts = np.array([one_hot[indices == index].sum(0) for index in range(fold_count)])
    assert (np.abs(counts - counts.mean(0)) <= np.maximum(1.5, 0.05 * counts.mean(0))).all()
    order = generator.permutation(1000)
    assert (
        folds.assign_folds(
            tasks.create_task([], "multi" if labels.ndim == 2 else None),
            labels[order],
            contents[order],
            groups[order],
            fold_count,
        )
        == indices[order]
    ).all()


@pytest.mark.slow
def test_replaying_an_api_run_gives_identical_weights(color_records, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = create_plan(color_records, seed=5)
    save_initial_weights(plan, "start", 1, plan.variables.initial_values)
    digest = loading.load_weights("start", LoadOptions()).compute_digest()
    flags = {"dataset_dir": color_records, "checkpoint_path": "start", "num_epochs": 1, "seed": 3, "batch_size": 8}
    flags |= {"train_image_size": (24, 16), "geometry": "pad", "cutmix": True, "flip": False, "learning_rate": 1 / 300}
    densenet_slim.train_model(train_dir="run", **flags)
    save_initial_weights(plan, "start", 2, create_plan(color_records).variables.initial_values)
    text = (tmp_path / "run/flags.txt").read_text()
    assert f"# Initial weights: digest {digest}\n" in text and f"numpy {np.__version__}" in text
    monkeypatch.chdir(tmp_path / "start")
    wait_for_exit(fork_script("train_image_classifier.py", flagfile="../run/flags.txt", train_dir="../replay"))
    assert_close(read_tensors(tmp_path / "replay"), read_tensors(tmp_path / "run"))
    assert read_card(tmp_path / "replay").transform.shape == (24, 16)
    assert (tmp_path / "replay/flags.txt").read_text() == text

    directory = str(tmp_path / "run")  # a longer run, without the flags that a resumed run inherits
    settings = {"num_epochs": 2, "seed": 3, "cutmix": True, "flip": False, "learning_rate": 1 / 300}
    options = make_options(color_records, directory, validation_fraction=None, precision="auto", **settings)
    loop = trainer.create_loop(options, Cluster(), directory)
    flag_file.write_flag_file(directory, loop.plan, loop.step)
    lines = set((tmp_path / "run/flags.txt").read_text().splitlines())
    assert set(text.splitlines()) - lines == {"--num_epochs=1.0"} and "--num_epochs=2.0" in lines
    assert f"# Before step {loop.step}: --num_epochs=1.0" in lines


@pytest.mark.parametrize("value", [" ", "a b ", "two\nlines", '"quoted"', "é#,=", "\udcff", ""])
def test_a_flag_file_keeps_any_text(color_records, tmp_path, value):
    write_file(tmp_path / "flags.txt", b"the user's")
    plan = create_plan(color_records)
    flag_file.write_flag_file(
        str(tmp_path), dataclasses.replace(plan, options=dataclasses.replace(plan.options, trainable_scopes=value)), 0
    )
    assert f"--trainable_scopes={value}" in app.expand_flag_files([f"--flagfile={tmp_path}/flags-replay.txt"])
    assert (tmp_path / "flags.txt").read_text() == "the user's"
