"""Measures how often eval's 95% intervals contain the true figure, on simulated two-class predictions.

python -m benchmarks.statistics_coverage [BLOCKS]

It runs BLOCKS (10) blocks of 500 simulations, and prints the overall coverage with the range over the blocks.
"""

import collections
import sys

import numpy as np
from scipy import special

from densenet_slim import tasks
from densenet_slim.tasks.base import RAW_SUFFIX
from densenet_slim.tasks.scoring import statistics

SEPARATION = 1.8  # between the classes' mean scores, in standard deviations
PREVALENCE = 0.4
CORRELATION = 0.6  # of the scores within a group
_SECOND_MODEL_NOISE = 0.5
_TASK = tasks.create_task(("negative", "positive"))
_BLOCK_SIZE = 500
_POPULATION_SIZE = 2_000_000


def simulate_margins(random: np.random.Generator, group_sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the labels, the group ids, and a score with unit variance in each class, for each image."""
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    labels = (random.random(len(group_sizes)) < PREVALENCE).astype(int)[groups]
    shared, own = random.normal(size=len(group_sizes))[groups], random.normal(size=len(groups))
    return labels, groups + 1, SEPARATION * (labels - 0.5) + CORRELATION**0.5 * shared + (1 - CORRELATION) ** 0.5 * own


def estimate_headline(labels: np.ndarray, groups: np.ndarray, margins: np.ndarray) -> dict[str, statistics.Estimate]:
    """Returns eval's estimates for a model whose logits differ by SEPARATION * `margins`."""
    logits = np.stack([np.zeros_like(margins), SEPARATION * margins], 1)
    headline = _TASK.collect_scores(labels, [logits]).estimate_metrics(statistics.Units(groups)).headline
    return {name: estimate for name, estimate in headline.items() if estimate}


def compute_true_values() -> dict[str, float]:
    """Returns the figures that have a closed form."""
    noisy_separation = SEPARATION / (1 + _SECOND_MODEL_NOISE**2) ** 0.5
    accuracy, auroc = special.ndtr(SEPARATION / 2), special.ndtr(SEPARATION / 2**0.5)
    return dict.fromkeys(["accuracy", "sensitivity", "specificity"], accuracy) | {
        "auroc": auroc,
        "accuracy difference": special.ndtr(noisy_separation / 2) - accuracy,
        "auroc difference": special.ndtr(noisy_separation / 2**0.5) - auroc,
    }


def measure_coverage(
    true_values: dict[str, float], seeds: range, is_grouped: bool, uses_groups: bool = True
) -> dict[str, float]:
    """Returns the fraction of simulations whose interval contains each of `true_values`.

    A simulation has 400 independent images or, if `is_grouped`, 100 groups of 1 to 9.
    """
    hit_counts: collections.Counter[str] = collections.Counter()
    for seed in seeds:
        random = np.random.default_rng(seed)
        labels, groups, margins = simulate_margins(
            random, random.integers(1, 10, 100) if is_grouped else np.ones(400, int)
        )
        first = estimate_headline(labels, groups * uses_groups, margins)
        intervals = {name: first[name].compute_interval() for name in true_values if name in first}
        if len(intervals) < len(true_values):
            noise = random.normal(0, _SECOND_MODEL_NOISE, len(margins))
            second = estimate_headline(labels, groups * uses_groups, margins + noise)
            for name in ("accuracy", "auroc"):
                intervals[f"{name} difference"] = statistics.compute_difference_interval(first[name], second[name])
        hit_counts.update(name for name, each in intervals.items() if each and each[0] <= true_values[name] <= each[1])
    return {name: hit_counts[name] / len(seeds) for name in true_values}


def main(block_count: int) -> None:
    population = estimate_headline(*simulate_margins(np.random.default_rng(10**6), np.ones(_POPULATION_SIZE, int)))
    true_values = {name: each.value for name, each in population.items() if not name.endswith(RAW_SUFFIX)}
    true_values |= compute_true_values()
    del true_values["recall_5"]
    cases = {"independent": (False, True), "groups": (True, True), "groups ignored": (True, False)}
    blocks = [range(index * _BLOCK_SIZE, (index + 1) * _BLOCK_SIZE) for index in range(block_count)]
    for title, case in cases.items():
        rows = [measure_coverage(true_values, seeds, *case) for seeds in blocks]
        for name in true_values:
            values = [row[name] for row in rows]
            print(
                f"{title:16}{name:22}{np.mean(values):7.1%}  blocks: {' '.join(f'{100 * each:.1f}' for each in values)}"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
