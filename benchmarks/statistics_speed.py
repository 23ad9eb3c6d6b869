"""Times all of eval's intervals, on simulated predictions.

python -m benchmarks.statistics_speed
"""

import time

import numpy as np

from densenet_slim import tasks
from densenet_slim.evaluation import summaries
from densenet_slim.tasks.base import Scores
from densenet_slim.tasks.scoring import statistics

_CASES = [(10_000, 10, False), (50_000, 1000, False), (50_000, 14, True), (50_000, 1000, True)]


def simulate_scores(image_count: int, class_count: int, multi_label: bool) -> Scores:
    """Returns the scores of a model that is right about three times in four."""
    random, names = np.random.default_rng(0), tuple(map(str, range(class_count)))
    task = tasks.create_task(names, "multi" if multi_label else "single")
    labels = random.integers(0, class_count, image_count)
    targets = labels[:, None] == np.arange(class_count)
    parts = np.array_split(targets, image_count // 1000)
    logits = (random.standard_normal(part.shape, np.float32) + 4 * part - 2 for part in parts)
    return task.collect_scores(targets.astype(np.int8) if multi_label else labels, logits)


def main() -> None:
    for image_count, class_count, multi_label in _CASES:
        simulated = simulate_scores(image_count, class_count, multi_label)
        for group_size in (1, 5):
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            units = statistics.Units(np.random.default_rng(0).permutation(image_count) // group_size + 1)
            summaries.summarize_scores(simulated, units)
            wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
            print(
                f"{image_count:,} images, {class_count:,} {'labels' if multi_label else 'classes'}, groups of "
                f"{group_size}: {wall_seconds:.2f} s, {cpu_seconds:.2f} s of CPU"
            )


if __name__ == "__main__":
    main()
