"""The time from process start to the first training step, and to the report of a usage error."""

import dataclasses
import sys
from collections.abc import Iterator

from benchmarks import inputs
from benchmarks.context import WEIGHTS, BenchmarkContext, create_command
from benchmarks.processes import Command, measure_first_step, run_to_completion
from benchmarks.results import SECONDS, Comparison
from benchmarks.suites import training

# With the settings that make the import fastest: huge pages, no garbage collection and no Keras.
_IMPORT_COMMAND = Command(
    [sys.executable, "-c", "import gc; gc.disable(); import tensorflow; print('global step 1', flush=True)"],
    {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "TF_USE_LEGACY_KERAS": "1"},
)
_MISTYPED_NAME = "mistyped"


def _measure_first_steps(context: BenchmarkContext, case: training.Case, is_last_case: bool) -> Iterator[Comparison]:
    def create_trainer() -> Command:
        return training.create_trainer_command(context, case, "trainer", max_number_of_steps=2)

    run_to_completion(create_trainer())  # fills our caches
    peers = {setting: training.create_torch_command(context, case, setting) for setting in training.EAGER_SETTINGS}
    repeats = [
        [measure_first_step(command) for command in (create_trainer(), _IMPORT_COMMAND, *peers.values())]
        for _ in range(context.repeat_count)
    ]
    values, import_values, *all_peer_values = zip(*repeats, strict=True)
    for setting, peer_values in zip(peers, all_peer_values, strict=True):
        comparison = Comparison(f"First training step, {case.model}", SECONDS, values, "PyTorch", peer_values, setting)
        yield comparison
        sums = list(map(sum, zip(peer_values, import_values, strict=True)))
        yield dataclasses.replace(comparison, peer="Importing TensorFlow plus PyTorch", peer_values=sums)
    if is_last_case:
        yield Comparison("Importing TensorFlow", SECONDS, import_values)


def _measure_usage_error(command: Command) -> float:
    (process,) = run_to_completion(dataclasses.replace(command, expects_failure=True))
    if _MISTYPED_NAME not in process.output:
        raise process.create_error(f"did not name {_MISTYPED_NAME!r}")
    return process.seconds


def _measure_usage_errors(context: BenchmarkContext) -> Iterator[Comparison]:
    """Yields the time of the command that reports each error last."""
    missing_path, records = context.clear_directory(_MISTYPED_NAME), inputs.prepare_cifar_records(context)
    outputs = context.clear_directory("outputs")
    cases = {
        "A mistyped path": [
            create_command("train", dataset_dir=missing_path, train_dir=outputs),
            create_command("eval", checkpoint_path=missing_path, dataset_dir=records),
            create_command("export", checkpoint_path=missing_path, output_file=outputs.with_suffix(".onnx")),
            create_command("classify", missing_path, checkpoint_path=f"hf:timm/{WEIGHTS}"),
        ],
        "A mistyped flag": [
            create_command(name, **{_MISTYPED_NAME: 1}) for name in ("train", "eval", "export", "classify")
        ],
    }
    for title, commands in cases.items():
        values = [max(map(_measure_usage_error, commands)) for _ in range(context.repeat_count)]
        yield Comparison(title, SECONDS, values)


def measure_startup(context: BenchmarkContext) -> Iterator[Comparison]:
    cases = [training.SMOKE_CASE] if context.smoke else training.TUNED_CASES
    for case in cases:
        yield from _measure_first_steps(context, case, case == cases[-1])
    yield from _measure_usage_errors(context)
