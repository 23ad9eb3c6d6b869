"""Fine-tuning on real data: the test score against the time of the whole process.

The runs of one case and seed take turns. Their results are kept in the work directory, so the suite can be stopped and
continued, or extended by more seeds. Delete fine_tuning_runs.json there after changing a recipe.
"""

import functools
import json
import pathlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics

import densenet_slim
from benchmarks import fine_tuning_sets, inputs, machine
from benchmarks.context import OUR_TURN_SECONDS, PEER_TURN_SECONDS, WEIGHTS, BenchmarkContext, create_command
from benchmarks.fine_tuning_sets import Row, Tables
from benchmarks.processes import Command, run_to_completion
from benchmarks.results import SECONDS, Comparison
from benchmarks.suites import training


class Case(NamedTuple):
    name: str
    example_count: int
    size: int
    metric: str = "accuracy"

    def __str__(self) -> str:
        return f"{self.name}, {self.example_count:,} images, {self.size} px"


class Run(NamedTuple):
    case: Case
    seed: int
    settings: Mapping[str, object]  # our flags, or timm's recipe
    is_timm: bool = False


class Result(NamedTuple):
    seconds: float
    score: float


# Only the first case has the default image size. The others are smaller, so that the suite takes hours and not days.
CASES = (
    Case("Food", 500, 224),
    Case("CIFAR-10", 500, 96),
    Case("Food", 50, 128),
    Case("COVID-19", 480, 96, "AUROC"),
    Case("NIH", 500, 96, "AUROC"),
    Case("Fashion-MNIST", 3000, 64),
)
RARE_CLASS_CASE = Case("8% trucks", 500, 64)
_SMOKE_CASE, _TRIAL_CASE = Case("Fashion-MNIST", 40, 32), Case("Food", 500, 64)
_SLOW_CASES = CASES[0], CASES[-1]  # with one seed
_FULL_CASES = CASES[:2]  # with every variant; the others have only the default and `_ADAM`
_DEFAULT, _ADAM, _TIMM = "default", "Our `--optimizer=adam`", "timm"
_OUR_FLAGS: dict[str, dict[str, object]] = {
    _DEFAULT: {},
    _ADAM: {"optimizer": "adam"},  # version 0.4.0's default
    "classifier only": {"trainable_scopes": "logits"},
    "`--num_epochs=8`": {"num_epochs": 8},
}
_TIMM_LENGTH = {"epochs": 5, "min_steps": 30}
_TIMM_RECIPES = [
    {"learning_rate": rate, "norm_multiplier": norm, "head_multiplier": head, "batch": batch}
    for rate, norm, head, batch in ((3e-4, 1, 10, 32), (1e-3, 1, 1, 32), (1.5e-4, 10, 20, 32), (1.5e-4, 1, 10, 16))
]


def _compute_score(case: Case, rows: list[Row], probabilities: np.ndarray) -> float:
    _, labels = fine_tuning_sets.encode_labels(rows)
    if case.metric == "AUROC":
        return float(metrics.roc_auc_score(labels, probabilities))
    return float(metrics.balanced_accuracy_score(labels.argmax(1), probabilities.argmax(1)))


def _predict_probabilities(train_dir: pathlib.Path, rows: list[Row]) -> np.ndarray:
    model, (names, _) = densenet_slim.load_model(train_dir), fine_tuning_sets.encode_labels(rows)
    return model.predict([row["path"] for row in rows]).probabilities[:, list(map(model.class_names.index, names))]


@functools.cache
def _select_timm_layout(context: BenchmarkContext, size: int) -> str:
    """Returns the name of PyTorch's faster eager setting at the image size `size`."""
    case = training.SMOKE_CASE if context.smoke else training.Case("densenet121", size, 8)
    return training.select_fastest_torch_setting(context, case, training.EAGER_SETTINGS)


def _create_command(context: BenchmarkContext, run: Run, tables: Tables, directory: pathlib.Path) -> Command:
    """Each of our runs reads a table of its own, so that its time includes the conversion."""
    rows = tables.train[: run.case.example_count]
    directory.mkdir()
    if not run.is_timm:
        flags: dict[str, object] = {
            "dataset_dir": fine_tuning_sets.write_csv(directory / "train.csv", rows),
            "seed": run.seed,
        }
        flags |= {"checkpoint_path": f"hf:timm/{WEIGHTS}", "train_image_size": run.case.size, **run.settings}
        flags |= {"group_column": "group"} if "group" in rows[0] else {}
        return create_command("train", train_dir=directory / "run", **flags).with_turns(OUR_TURN_SECONDS)
    paths: dict[str, Any] = {
        "train_paths": [row["path"] for row in rows],
        "test_paths": [row["path"] for row in tables.test],
    }
    np.savez(directory / "arrays.npz", labels=fine_tuning_sets.encode_labels(rows)[1], **paths)
    settings = {"arrays": directory / "arrays.npz", "output_file": directory / "probabilities.npy", "seed": run.seed}
    settings |= {"weights": WEIGHTS, "size": run.case.size, "bfloat16": machine.has_bfloat16(), **_TIMM_LENGTH}
    settings |= {**training.TORCH_SETTINGS[_select_timm_layout(context, run.case.size)], **run.settings}
    return context.create_peer_command("timm_fine_tune", settings).with_turns(PEER_TURN_SECONDS)


def _measure_runs(context: BenchmarkContext, runs: list[Run], tables: Tables) -> list[Result]:
    """Returns the result of each run. Those that the work directory lacks are measured now, in turns."""
    path = context.work_dir / "fine_tuning_runs.json"
    stored = json.loads(path.read_text()) if path.exists() and not context.smoke else {}
    new_runs = {
        context.clear_directory(f"run{index}"): run for index, run in enumerate(runs) if repr(run) not in stored
    }
    commands = [_create_command(context, run, tables, directory) for directory, run in new_runs.items()]
    for (directory, run), process in zip(new_runs.items(), run_to_completion(*commands), strict=True):
        if run.is_timm:
            seconds, probabilities = process.steps[-1].seconds, np.load(directory / "probabilities.npy")
        else:
            seconds, probabilities = process.seconds, _predict_probabilities(directory / "run", tables.test)
        stored[repr(run)] = result = Result(seconds, _compute_score(run.case, tables.test, probabilities))
        print(f"{run}: {result}", flush=True)
    if not context.smoke:
        path.write_text(json.dumps(stored, indent=1))
    return [Result(*stored[repr(run)]) for run in runs]


def compile_kernels(context: BenchmarkContext) -> None:
    """Fills our caches of compiled code, with one step of each recipe."""
    tables = fine_tuning_sets.prepare_tables(context, _SMOKE_CASE.name)
    for name in (_DEFAULT, _ADAM):
        run = Run(_SMOKE_CASE, 0, _OUR_FLAGS[name] | {"max_number_of_steps": 1})
        run_to_completion(_create_command(context, run, tables, context.clear_directory("warm_up")))


def select_timm_recipes(context: BenchmarkContext) -> Sequence[Mapping[str, object]]:
    """Returns the two most accurate on training images that no case trains on. The best depends on the image size."""
    if context.smoke:
        return _TIMM_RECIPES[:1]
    rows = fine_tuning_sets.prepare_tables(context, _TRIAL_CASE.name).train
    runs = [Run(_TRIAL_CASE, 0, recipe, True) for recipe in _TIMM_RECIPES]
    results = _measure_runs(context, runs, Tables(rows, rows[-1000:]))
    return [_TIMM_RECIPES[index] for index in np.argsort([-result.score for result in results])[:2]]


def _compare_results(title: str, ours: list[Result], peer: str, theirs: list[Result], **fields: Any) -> Comparison:
    """Compares the seeds that both sides have."""
    sides = list(zip(*zip(ours, theirs, strict=False), strict=True))
    seconds, peer_seconds = ([result.seconds for result in side] for side in sides)
    scores = [statistics.fmean(result.score for result in side) for side in sides]
    return Comparison(title, SECONDS, seconds, peer, peer_seconds, accuracies=scores, **fields)


def measure_case(
    context: BenchmarkContext, case: Case, variants: Mapping[str, Run], seed_count: int
) -> dict[str, list[Result]]:
    """Returns the results of each of `variants`, by seed. After the first seed, only two variants are repeated."""
    tables = fine_tuning_sets.prepare_tables(context, case.name)
    results: dict[str, list[Result]] = {name: [] for name in variants}
    for seed in range(seed_count):
        names = [_DEFAULT, _ADAM] if seed else list(variants)
        runs = [variants[name]._replace(seed=seed) for name in names]
        for name, result in zip(names, _measure_runs(context, runs, tables), strict=True):
            results[name].append(result)
    return results


def list_variants(context: BenchmarkContext, case: Case) -> dict[str, Run]:
    if case == RARE_CLASS_CASE:
        return {name: Run(case, 0, _OUR_FLAGS[name] | {"class_balance": True}) for name in (_DEFAULT, _ADAM)}
    if case not in _FULL_CASES and not context.smoke:
        return {name: Run(case, 0, _OUR_FLAGS[name]) for name in (_DEFAULT, _ADAM)}
    ours = {name: Run(case, 0, flags) for name, flags in _OUR_FLAGS.items()}
    return ours | {f"{_TIMM} {i}": Run(case, 0, recipe, True) for i, recipe in enumerate(select_timm_recipes(context))}


def _compare_with_timm(case: Case, results: Mapping[str, list[Result]]) -> Comparison:
    """Compares timm's best score and shortest time with our shortest run that reaches it, or else with our default."""
    seconds, scores = zip(*(runs[0] for name, runs in results.items() if name not in _OUR_FLAGS), strict=True)
    best = Result(min(seconds), max(scores))
    first = {name: results[name][0] for name in _OUR_FLAGS}
    matching_names = [name for name in first if first[name].score >= best.score]
    name = min(matching_names, key=first.__getitem__, default=_DEFAULT)
    is_headline = bool(matching_names) and case == CASES[0]
    title = f"Fine-tune on {case}, {name}" if is_headline else f"{case}, {name}"
    return _compare_results(title, results[name], _TIMM, [best], is_headline=is_headline)


def measure_fine_tuning(context: BenchmarkContext) -> Iterator[Comparison]:
    inputs.prepare_weights(context)
    compile_kernels(context)
    for case in [_SMOKE_CASE] if context.smoke else [*CASES, RARE_CLASS_CASE]:
        seed_count = 1 if context.smoke or case in _SLOW_CASES else context.seed_count
        results = measure_case(context, case, list_variants(context, case), seed_count)
        for name in (name for name in results if name in _OUR_FLAGS.keys() - {_ADAM}):
            title = f"{case}, {'`--class_balance`' if case == RARE_CLASS_CASE else name}"
            yield _compare_results(title, results[name], _ADAM, results[_ADAM])
        if results.keys() - _OUR_FLAGS.keys():
            yield _compare_with_timm(case, results)
