"""Groups, subgroups, ensembles, cross-fitted thresholds and compare, through the Python API."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import special, stats

import densenet_slim
from densenet_slim.checkpoints import training_set
from densenet_slim.cli import compare
from densenet_slim.data import factory
from densenet_slim.data.identity import IdentitySet
from densenet_slim.utils.errors import UserError
from tests.evaluation.test_report import ParsedPage
from tests.helpers.evaluation import (
    compute_reference_logits,
    convert_rows,
    make_image,
    make_model,
    make_run_fields,
    read_csv,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories

COUNT = 24  # test images, in groups of 3; 12 more are training images
LABELS = np.where(np.arange(COUNT + 12) == 0, 1, np.arange(COUNT + 12) // 3 % 2)  # the first group is mixed
SITES = np.array(["<i>north", "=south", ""])[np.arange(COUNT + 12) % 3]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A table, its conversion `data`, and the runs `run0` and `run1`, evaluated on it."""
    root, rows = tmp_path_factory.mktemp("breakdown"), [("path", "label", "split", "patient_id", "site")]
    for index, (label, site) in enumerate(zip(LABELS, SITES, strict=True)):
        path = save_image(root / "images" / f"{index}.png", make_image(index))
        rows.append((path, "ab"[label], "test" if index < COUNT else "train", f"p{index // 3}", site))
    data = convert_rows(root, rows)
    for seed in (0, 1):
        save_trained_model(root / f"run{seed}", seed, IdentitySet.from_hashes(*[np.ones(1, np.uint64)] * 2))
        (root / f"run{seed}/metrics.jsonl").write_text('{"step": 5, "loss": 2}\n{"step": 10, "loss": 1}\n')
        densenet_slim.evaluate_model(checkpoint_path=root / f"run{seed}", dataset_dir=data, report=False)
    return root


@pytest.fixture(scope="module")
def probabilities():
    """The probability of class b from each of the two models, [2, images]."""
    pixels = [make_image(index) for index in range(len(LABELS))]
    logits = [compute_reference_logits(make_model("ab", seed), pixels) / (2 + seed) for seed in (0, 1)]
    return special.softmax(logits, 2)[..., 1]


def save_trained_model(directory, seed, trained_on, thresholds=None, cross_fitted_thresholds=None, **fields):
    training_set.write_training_set(str(directory), trained_on)
    run = make_run_fields(split_version=2, seed=seed, recipe={"name": "fast"}) | fields
    card = {
        "training_set_digest": training_set.compute_digest(trained_on),
        "cross_fitted_thresholds": cross_fitted_thresholds,
    }
    save_checkpoint(make_model("ab", seed, run=run, temperature=2.0 + seed, thresholds=thresholds, **card), directory)


def run_eval(root, **flags):
    defaults = {"checkpoint_path": root / "run0", "dataset_dir": root / "data", "eval_dir": "out", "report": False}
    return densenet_slim.evaluate_model(**defaults | flags).metrics


def read_probabilities(path):
    return {int(row["path"].rpartition("/")[2][:-4]): float(row["probability:b"]) for row in read_csv(path)}


@pytest.mark.slow
def test_groups_and_subgroups(root, probabilities, tmp_path):
    flags = {"subgroup_columns": "site", "subgroup_table": root / "labels.csv", "positive_class": "a"}
    results = run_eval(root, **flags, batch_size=5, report=True)
    means, is_correct = probabilities[0, 3:COUNT].reshape(-1, 3).mean(1), (probabilities[0] > 0.5) == LABELS
    rows = read_csv("out/groups.csv")
    assert sorted(float(row["probability:b"]) for row in rows) == pytest.approx(np.sort(means), abs=1e-5)
    assert {row["image_count"] for row in rows} == {"3"}
    assert (results["groups"]["count"], results["groups"]["mixed_count"]) == (7, 1)
    assert results["groups"]["accuracy"] == pytest.approx(np.mean((means > 0.5) == LABELS[3:COUNT:3]))
    assert results["sensitivity"] == pytest.approx(is_correct[:COUNT][LABELS[:COUNT] == 0].mean())
    assert {entry["value"] for entry in results["subgroups"]["site"]} == set(SITES)
    for entry in results["subgroups"]["site"]:  # A site has one image of each group.
        test = stats.binomtest(int(is_correct[:COUNT][SITES[:COUNT] == entry["value"]].sum()), entry["count"])
        assert entry["confidence_intervals"]["accuracy"] == pytest.approx(test.proportion_ci(method="wilson"))
    assert "'=south" in {row["value"] for row in read_csv("out/subgroups.csv")}
    row = read_csv("out/classes.csv")[0]
    assert [float(row["recall_low"]), float(row["recall_high"])] == pytest.approx(
        results["confidence_intervals"]["sensitivity"], abs=1e-5
    )
    assert {"<i>north", "images averaged"} <= set(ParsedPage((tmp_path / "out/report.html").read_text("utf-8")).texts)
    assert not any(b"north" in path.read_bytes() for path in (root / "data").iterdir())
    run_eval(root)
    assert not (tmp_path / "out/subgroups.csv").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"subgroup_columns": "site"}, "as --subgroup_table"),
        ({"subgroup_columns": "age", "subgroup_table": "labels.csv"}, "site"),
        ({"subgroup_table": "labels.csv"}, "needs --subgroup_columns"),
        ({"positive_class": "c"}, "choose 'a' or 'b'"),
    ],
)
def test_bad_flags_stop_before_any_output(root, tmp_path, flags, message):
    shutil.copy(root / "labels.csv", tmp_path)
    with pytest.raises(UserError, match=message):
        run_eval(root, **flags)
    assert not (tmp_path / "out").exists()


def test_an_ensemble_scores_a_training_image_with_the_fold_that_never_saw_its_group(root, probabilities, tmp_path):
    train = factory.get_dataset(None, "train", str(root / "data"))
    numbers = np.array([int(name.rpartition("/")[2][:-4]) for name in train.list_filenames()])
    for fold, seen in enumerate([[24, 27, 33], [30, 34]]):  # One image of a group; both folds saw the last group.
        rows = np.isin(numbers, seen)
        trained_on = IdentitySet.from_hashes(train.content_hashes[rows], train.group_hashes[rows])
        thresholds = (0.999, 0.001) if fold else (0.001, 0.999)
        save_trained_model(tmp_path / f"cv/fold{fold}", fold, trained_on, thresholds, fold={"index": fold, "count": 2})
    results = run_eval(root, checkpoint_path="cv", dataset_split_name="all", eval_dir=None, batch_size=7)
    expected = np.r_[probabilities[:, :24].mean(0), probabilities[1, 24:30], probabilities[0, 30:33]]
    (path,) = tmp_path.glob("cv/eval_all*/scores.csv")
    assert read_probabilities(path) == pytest.approx(dict(enumerate(expected)), abs=1e-5)
    assert (results["out_of_fold_count"], results["excluded_count"], results["temperature"]) == (9, 3, [2, 3])
    predicted = dict(zip(read_probabilities(path), (row["label"] for row in read_csv(path)), strict=True))
    assert "".join(predicted[number] for number in range(24, 33)) == "bbbbbbaaa"  # each fold's own threshold


def test_validation_images_get_the_thresholds_that_were_fitted_without_them(root, tmp_path):
    train, test = (factory.get_dataset(None, split, str(root / "data")) for split in ("train", "test"))
    trained_on = IdentitySet.from_hashes(train.content_hashes, train.group_hashes)
    cross_fitted = [[0.999, 0.001] if part % 2 else [0.001, 0.999] for part in range(5)]
    save_trained_model(tmp_path / "run", 0, trained_on, (0.001, 0.999), cross_fitted_thresholds=cross_fitted)
    results = run_eval(root, checkpoint_path="run", dataset_split_name="all")
    assert results["thresholds_cross_fitted"] and not results["thresholds_fitted_on_data"]
    assert [int(row["class_id"]) for row in read_csv("out/scores.csv")] == (test.group_hashes % 5 % 2).tolist()
    results = run_eval(root, checkpoint_path="run", dataset_split_name="test")
    assert not results["thresholds_cross_fitted"] and results["sensitivity"] == 0


def test_compare_pairs_runs_and_eval_directories(root, probabilities, tmp_path, capsys):
    run_eval(root, max_num_batches=1, batch_size=10, positive_class="a")
    compare.main(compare.Options(), str(root / "run0"), str(root / "run1"), "out")
    stored = json.loads((tmp_path / "comparison/comparison.json").read_text())
    assert stored["settings"] == {"temperature": [2, 3, 2], "seed": [0, 1, 0], "positive_class": ["b", "b", "a"]}
    losses = -np.log(np.where(LABELS, probabilities, 1 - probabilities))[:, :COUNT].reshape(2, -1, 3).mean(2)
    other, subset = densenet_slim.compare_runs([root / "run0", root / "run1"], "pair").runs[1], stored["runs"][2]
    expected = stats.ttest_rel(losses[1], losses[0]).confidence_interval()
    assert other["differences"]["loss"]["confidence_interval"] == pytest.approx(expected, abs=1e-5)
    assert "sensitivity" in other["differences"]
    assert subset["paired_count"] == 10 and "10 images that all scored" in stored["runs"][0]["note"]
    assert [row["difference"] for row in subset["differences"].values()] == pytest.approx(
        [0] * len(subset["differences"]), abs=1e-5
    )
    assert "seed: 0 | 1 | 0" in capsys.readouterr().out
    page = ParsedPage((tmp_path / "comparison/comparison.html").read_text("utf-8"))
    assert {"A", "B", "C", "Training loss"} <= set(page.get_chart_texts("Training curves")) and "B − A" in page.texts


def test_compare_without_an_evaluation_and_with_bad_input(root, tmp_path):
    save_checkpoint(make_model("ab", temperature=4.0), tmp_path / "new")
    result = densenet_slim.compare_runs([root / "run0", "new"])
    assert result.settings["temperature"] == [2, 4] and "new has no evaluation" in result.runs[1]["note"]
    (page := tmp_path / "comparison/comparison.html").write_text("my notes")
    shutil.copytree(next(root.glob("run1/eval_*")), "corrupt")
    (tmp_path / "corrupt/scores.npz").write_bytes(b"PK")
    for paths, directory, message in [
        (["new"], "other", "at least two"),
        (["new", "absent"], "other", "absent is neither"),
        ([root / "run0", "corrupt"], "other", "scores.npz is corrupt"),
        (["new", "new"], "comparison", "compare did not write it"),
    ]:
        with pytest.raises(UserError, match=message):
            densenet_slim.compare_runs(paths, directory)
    assert page.read_text() == "my notes" and not (tmp_path / "other").exists()


def test_the_report_of_a_non_square_input_keeps_its_aspect(root, tmp_path):
    assert run_eval(root, eval_image_size="8x16", report=True)["transform"]["size"] == [8, 16]
    source = (tmp_path / "out/report.html").read_text("utf-8")
    page = ParsedPage(source)
    pictures = [*page.find_images("The image"), *page.find_images("Its heat map")]
    assert {Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).size for uri in pictures} == {(224, 112)}
    assert "8x16 pixels" in source and page.find_images("Its heat map")
