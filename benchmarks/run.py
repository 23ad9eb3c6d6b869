"""Runs benchmark suites, and saves each in this machine's file in benchmarks/results/ as it finishes.

python -m benchmarks.run --peer_python=PATH --cifar_dir=DIR --photo_dir=DIR [--prepare | --smoke] [SUITE...]
"""

import argparse
import datetime
import os
import pathlib
import sys
import time
import traceback
from collections.abc import Callable, Iterable

import densenet_slim
from benchmarks import inputs, machine, peer_recipes, results, tables
from benchmarks.context import BenchmarkContext
from benchmarks.processes import ROOT, measure_first_step
from benchmarks.suites import accuracy, classify, exports, fine_tuning, startup, trainer_settings, training

SUITES: dict[str, Callable[[BenchmarkContext], Iterable[results.Comparison]]] = {
    "classify": classify.measure_classify,
    "startup": startup.measure_startup,
    "training": training.measure_tuned_cases,
    "untuned": training.measure_untuned_cases,
    "exports": exports.measure_exports,
    "from_scratch": accuracy.measure_from_scratch,
    "fine_tuning": fine_tuning.measure_fine_tuning,
    "trainer_settings": trainer_settings.measure_trainer_settings,
}


def prepare_work_directory(context: BenchmarkContext) -> None:
    """Creates the input files, selects the peers' recipes, and fills torch.compile's cache."""
    for prepare_input in inputs.INPUT_FUNCTIONS:
        prepare_input(context)
    peer_recipes.select_recipe(context, peer_recipes.FROM_SCRATCH)
    for case in (*training.TUNED_CASES, *training.UNTUNED_CASES, peer_recipes.FROM_SCRATCH.case):
        seconds = measure_first_step(training.create_torch_command(context, case, training.COMPILED))
        print(f"{case}: compiled PyTorch's first step after {seconds:.0f} s", flush=True)


def run_suite(context: BenchmarkContext, name: str) -> None:
    """Runs the suite `name`, prints all its comparisons, and saves them unless `context.smoke` is set."""
    versions = {"densenet-slim": densenet_slim.__version__} | machine.read_package_versions(context.peer_python)
    conditions = {"date": datetime.date.today().isoformat(), "commit": machine.read_commit(), "versions": versions}
    start_time, comparisons = time.monotonic(), []
    for comparison in SUITES[name](context):
        print(tables.format_table([comparison]).splitlines()[-1], flush=True)
        comparisons.append(comparison)
    minutes = round((time.monotonic() - start_time) / 60, 1)
    print(f"{name} took {minutes} minutes\n", flush=True)
    if comparisons and not context.smoke:
        hardware = machine.describe_hardware()
        path = results.get_results_path(hardware)
        results.save_suite(path, hardware, name, conditions | {"minutes": minutes}, comparisons)


def main() -> None:
    def parse_path(text: str) -> pathlib.Path:
        return pathlib.Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer_python", type=os.path.abspath, required=True, help="has benchmarks/requirements.txt")
    parser.add_argument("--cifar_dir", type=parse_path, required=True, help="CIFAR-10's binary batches")
    parser.add_argument("--photo_dir", type=parse_path, required=True, help="a directory of 100 ImageNet photos")
    parser.add_argument("--real_data_dir", type=parse_path, default=ROOT / "runs", help="see docs/benchmarks.md")
    parser.add_argument("--seed_count", type=int, default=3, help="for each run of fine_tuning")
    parser.add_argument("--work_dir", type=parse_path, default=ROOT / "runs" / "benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; all by default")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--prepare", action="store_true", help="only do the work that is not timed")
    mode.add_argument("--smoke", action="store_true", help="run at toy sizes, and save nothing")
    arguments = vars(parser.parse_args())
    names, only_prepare = arguments.pop("suites") or list(SUITES), arguments.pop("prepare")
    if unknown_names := [name for name in names if name not in SUITES]:
        parser.error(f"unknown suite {unknown_names[0]!r}; choose from {', '.join(SUITES)}")
    context = BenchmarkContext(**arguments)
    if only_prepare:
        prepare_work_directory(context)
        return
    failed_names = []
    for name in names:
        try:
            run_suite(context, name)
        except RuntimeError:  # from a subprocess; the other suites can still run
            traceback.print_exc()
            failed_names.append(name)
    if failed_names:
        sys.exit(f"failed suites: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
