"""Ordered grades, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

import densenet_slim
from densenet_slim import tasks
from densenet_slim.tasks.scoring.statistics import Units
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.evaluation import read_csv
from tests.helpers.training import DEFAULT_FLAGS, make_images


@pytest.mark.parametrize("seed", range(5))
def test_kappa_and_its_influence_equal_scikit_learns(seed):
    random, task = np.random.default_rng(seed), tasks.create_task("01234", "ordinal")
    labels = np.r_[0:5, random.integers(0, 5, 55)]
    predicted, direction = (labels + random.integers(-2, 2, 60)).clip(0, 4), random.normal(size=60)
    headline = task.collect_scores(labels, [np.eye(5)[predicted]]).estimate_metrics(Units(np.zeros(60))).headline
    before, after = (
        metrics.cohen_kappa_score(labels, predicted, weights="quadratic", sample_weight=1 + step * direction)
        for step in (0, 1e-6)
    )
    kappa = headline["quadratic_kappa"]
    assert kappa.value == pytest.approx(before)
    assert kappa.influence @ direction == pytest.approx((after - before) / 1e-6, rel=0.02, abs=1e-4)
    assert headline["mean_absolute_error"].value == pytest.approx(metrics.mean_absolute_error(labels, predicted))


def test_grades_are_ordered_by_the_number_in_their_names():
    task = tasks.TASKS["ordinal"].from_class_names(["grade_10", "grade_2", "0_none"])
    assert task.class_names == ("0_none", "grade_2", "grade_10")
    with pytest.raises(densenet_slim.UserError, match="grade in its name.*'mild'"):
        task.from_class_names(["mild", "severe"])


@pytest.mark.slow
def test_an_ordinal_run_is_selected_and_scored_by_kappa(tmp_path):
    data, flags = make_images(tmp_path / "images"), DEFAULT_FLAGS | {"validation_fraction": 0.3}
    run = densenet_slim.train_model(dataset_dir=data, train_dir="run", label_mode="ordinal", num_epochs=2, **flags)
    assert "validation_quadratic_kappa" in run.best_metrics
    densenet_slim.export_model(checkpoint_path="run", output_file="model.pb")
    result = densenet_slim.evaluate_model(checkpoint_path="model.pb", dataset_dir=data)
    rows = read_csv(f"{result.eval_dir}/scores.csv")
    truth, predicted = ([int(row[key]) for row in rows] for key in ("true_id", "class_id"))
    expected = metrics.cohen_kappa_score(truth, predicted, weights="quadratic", labels=[0, 1, 2])
    assert result.metrics["quadratic_kappa"] == pytest.approx(expected)
