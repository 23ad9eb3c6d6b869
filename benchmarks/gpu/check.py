"""Checks a GPU: the commands and backends in tests/gpu, and the speed beside PyTorch and Keras.

It writes benchmarks/gpu/results/<GPU>.json, and prints the table of docs/gpu.md. With --table it only prints that.
"""

import argparse
import importlib.metadata
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks import processes
from benchmarks.gpu import speed
from benchmarks.processes import ROOT

_RESULTS_DIRECTORY = ROOT / "benchmarks" / "gpu" / "results"
_START_TIMEOUT, _TURN_COUNT = 420, 3


def format_table(results: dict[str, Any]) -> str:
    """Returns Markdown with each runner's median images/s and peak memory, and the ratio to the best PyTorch."""
    rows = [row for row in results["speed"] if row["images_per_second"]]
    names = list(dict.fromkeys(row["runner"] for row in rows))
    lines = ["| Case | " + " | ".join(names) + " | cuda / best PyTorch |", "|---" * (len(names) + 2) + "|"]
    for case in dict.fromkeys(row["case"] for row in rows):
        medians = {row["runner"]: statistics.median(row["images_per_second"]) for row in rows if row["case"] == case}
        memory = {row["runner"]: row.get("peak_memory_mb", 0) for row in rows if row["case"] == case}
        cells = [f"{medians[name]:,.0f} ({memory[name]:,} MB)" if name in medians else "" for name in names]
        is_complete = {"cuda", "PyTorch, compiled"} <= medians.keys()
        ratio = (
            f"{medians['cuda'] / max(x for name, x in medians.items() if 'PyTorch' in name):.2f}x"
            if is_complete
            else ""
        )
        lines.append("| " + " | ".join([case, *cells, ratio]) + " |")
    return "\n".join(lines)


def _group_cases(cases: list[speed.Case], memory_gb: float) -> list[list[speed.Case]]:
    """Returns groups of cases whose runners fit in `memory_gb` together."""
    groups: list[list[speed.Case]] = []
    for case in cases:
        fitting = (group for group in groups if sum(each.memory_gb for each in [*group, case]) <= memory_gb)
        if group := next(fitting, None):
            group.append(case)
        else:
            groups.append([case])
    return groups


def _measure_speeds(runners: list[speed.Runner], tests: subprocess.Popen[bytes]) -> list[dict[str, Any]]:
    """Starts the runners while `tests` run, and times them after `tests` end. Returns a row for each."""
    with processes.open_processes(*(runner.command for runner in runners)) as started:
        rates = {process: list[float]() for process in processes.warm_up_together(started, 4, _START_TIMEOUT)}
        tests.wait()
        for _ in range(_TURN_COUNT):
            for process, values in rates.items():  # alone, so that no measured step overlaps another's queued work
                values += processes.measure_step_rates([process], 1, 1)[0]
    rows = []
    for runner, process in zip(runners, started, strict=True):
        speeds = [round(runner.case.batch * rate) for rate in rates.get(process, ())]
        row = {"case": str(runner.case), "runner": runner.name, "images_per_second": speeds}
        if not speeds:
            rows.append(row | {"error": process.output[-600:]})
            continue
        logged = json.loads((runner.directory / "metrics.jsonl").read_text().splitlines()[-2])
        rows.append(row | {name: logged[name] for name in ("peak_memory_mb", "input_wait_fraction") if name in logged})
    return rows


def _time_warm_start(case: speed.Case, directory: pathlib.Path) -> float:
    """Returns the seconds from the start of the process to its first logged step."""
    runner = speed.create_trainer(case, "warm start", directory, "--backend=cuda", *speed.SGD_FLAGS)
    return round(processes.measure_first_step(runner.command), 1)


def run_check(arguments: argparse.Namespace, directory: pathlib.Path) -> dict[str, Any]:
    """Returns the contents of the results file. `directory` is for records and runs."""
    start_time, cases = time.monotonic(), [speed.CASES[index] for index in arguments.cases]
    os.environ |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader,nounits", "--id=0"]
    gpu_name, driver, memory_mb = subprocess.check_output(query, text=True).strip().split(", ")
    with open(directory / "tests.log", "w") as log:
        command = [sys.executable, "-m", "pytest", "-q", "-n6", "--tb=short", "tests/gpu"]
        tests = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
    speed.write_records(sorted(arguments.photos.glob("*.JPEG")), directory)
    rows = []
    for group in _group_cases(cases, 0.85 * int(memory_mb) / 1024):  # the rest is for the tests
        runners = [runner for case in group for runner in speed.list_runners(case, directory, arguments.weights)]
        rows += _measure_speeds(runners, tests)
    print(test_output := (directory / "tests.log").read_text(), flush=True)
    return {
        "gpu": gpu_name,
        "cpu_count": os.cpu_count(),
        "versions": {"driver": driver}
        | {name: importlib.metadata.version(name) for name in ("tensorflow", "triton", "torch", "keras")},
        "tests": {"exit_status": tests.returncode, "summary": test_output.strip().splitlines()[-1]},
        "speed": rows,
        "warm_start_seconds": {
            str(case): _time_warm_start(case, directory) for case in cases if case in speed.CASES[:2]
        },
        "total_seconds": round(time.monotonic() - start_time),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=pathlib.Path, help="a directory of ImageNet's *.JPEG files, to train on")
    parser.add_argument("--weights", default="hf:timm/densenet121.tv_in1k", help="DenseNet-121, for inference")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(speed.CASES)), help="indices in speed.CASES")
    parser.add_argument("--table", type=pathlib.Path, help="a results file to print")
    parser.add_argument("--tune", nargs="+", metavar="MODEL:SIZE:BATCH", help="first tune the tiles for these runs")
    arguments = parser.parse_args()
    if arguments.table:
        return print(format_table(json.loads(arguments.table.read_text())))
    if not (arguments.photos and any(arguments.photos.glob("*.JPEG"))):
        parser.error("--photos must be a directory with *.JPEG files")
    if arguments.tune:
        subprocess.run([sys.executable, "-m", "benchmarks.gpu.tune_tiles", *arguments.tune], cwd=ROOT, check=True)
    with tempfile.TemporaryDirectory() as directory:
        results = run_check(arguments, pathlib.Path(directory))
    _RESULTS_DIRECTORY.mkdir(exist_ok=True)
    (_RESULTS_DIRECTORY / f"{results['gpu'].replace(' ', '_')}.json").write_text(json.dumps(results, indent=1) + "\n")
    print(format_table(results))
    sys.exit(results["tests"]["exit_status"] or any("error" in row for row in results["speed"]))


if __name__ == "__main__":
    main()
