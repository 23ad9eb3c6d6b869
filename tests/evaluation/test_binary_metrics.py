"""Eval's and compare's figures name their class, agree with each other, and count every negative."""

import pathlib
import re

import numpy as np
import pytest
from sklearn import metrics

import densenet_slim
from tests.helpers.evaluation import (
    compute_reference_logits,
    make_image,
    make_model,
    read_csv,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.layouts import write_lines

NAMES, IMAGES = ("defect", "good"), [make_image(seed) for seed in range(30)]


@pytest.fixture(scope="module")
def margins():
    """Each image's logit of `defect` less that of `good`."""
    return -np.diff(compute_reference_logits(make_model(NAMES), IMAGES))[:, 0]


def evaluate_model(model, cells, eval_dir="results", **flags):
    """Scores `model` on as many of IMAGES as there are label `cells`."""
    paths = [save_image(pathlib.Path(f"images/{index}.png"), IMAGES[index]) for index in range(len(cells))]
    table = write_lines(pathlib.Path(f"{eval_dir}.csv"), "path,labels", *map(",".join, zip(paths, cells, strict=True)))
    flags = {"checkpoint_path": save_checkpoint(model, f"{eval_dir}_model"), "report": False} | flags
    return densenet_slim.evaluate_model(dataset_dir=table, dataset_split_name="all", eval_dir=eval_dir, **flags)


def test_binary_metrics_follow_and_name_the_positive_class(margins, capsys):
    is_defect = np.arange(30) % 5 == 0
    model = make_model(NAMES, thresholds=(0.9999, 0.0001))
    result = evaluate_model(model, np.where(is_defect, *NAMES), positive_class="defect")
    assert result.metrics["average_precision"] == pytest.approx(metrics.average_precision_score(is_defect, margins))
    assert (result.metrics["sensitivity"], result.metrics["balanced_accuracy"]) == (0, 0.5)
    output = capsys.readouterr().err
    for text in ("Sensitivity for defect: 0.0000", "never predicts defect", "no better than a constant"):
        assert text in output


@pytest.mark.slow
def test_the_reports_threshold_gives_its_confusion_matrix(margins):
    probabilities = 1 / (1 + np.exp(margins))
    threshold = float(np.sort(probabilities)[15]) + 1e-5
    threshold -= 2e-5 * (float(f"{threshold:.3g}") > threshold)  # Rounded to three digits, it passes an image.
    evaluate_model(make_model(NAMES, thresholds=(1 - threshold, threshold)), NAMES * 15, report=True)
    stated = float(re.search(r"operating point\D*([\d.]*\d)", pathlib.Path("results/report.html").read_text())[1])
    rows = read_csv("results/scores.csv")
    assert [float(row["probability:good"]) >= stated for row in rows] == [row["label"] == "good" for row in rows]


def test_a_label_that_no_list_names_is_negative():
    model = make_model(("a", "b", "c"), multi_label=True, thresholds=(0.5, 0.5, 1e-6))
    row = evaluate_model(model, ["a|b", "a", "b"] * 2).metrics["classes"][2]
    assert (row["label"], row["specificity"]) == ("c", 0)


@pytest.mark.slow
def test_compare_shows_the_figures_that_it_subtracts(margins):
    labels = np.where(margins > np.median(margins), *NAMES)
    model = make_model(NAMES, thresholds=(threshold := float(1 / (1 + np.exp(-np.median(margins)))), 1 - threshold))
    evaluate_model(model, [*labels[:20], *np.where(labels[20:] == "good", *NAMES)], "first")
    evaluate_model(model, labels[:20], "second")
    difference = densenet_slim.compare_runs(paths=["first", "second"]).runs[1]["differences"]["auroc"]
    row = re.search(r"(?s)>Accuracy</td>(.*?)</tr>", pathlib.Path("comparison/comparison.html").read_text())[1]
    assert re.findall(r"<td>([+\d.]+)", row) == ["100.0", "100.0", "+0.00"]
    assert difference["baseline"] == difference["value"] == 1


def test_two_perfect_rankings_differ_by_an_interval_of_some_width():
    from densenet_slim.tasks.scoring import statistics

    labels = np.arange(30) % 2
    auroc = statistics.estimate_ranking(labels + 0.0, labels, statistics.Units(np.zeros(30)))["auroc"]
    low, high = statistics.compute_difference_interval(auroc, auroc)
    assert low < -0.05 and high > 0.05
