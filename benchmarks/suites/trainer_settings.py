"""Our trainer against itself: Muon, --memory_efficient, a frozen backbone, and a second worker."""

import json
import os
import shlex
import socket
from collections.abc import Iterator, Mapping

from benchmarks.context import OUR_TURN_SECONDS, PEER_TURN_SECONDS, WEIGHTS, BenchmarkContext
from benchmarks.processes import Command, measure_step_rates, open_processes
from benchmarks.results import IMAGES_PER_SECOND, Comparison
from benchmarks.suites import training

Flags = Mapping[str, object]


def _compare_variants(
    context: BenchmarkContext, case: training.Case, baseline: str, baseline_flags: Flags, variants: Mapping[str, Flags]
) -> Iterator[Comparison]:
    """Yields a comparison with the baseline for each of `variants`, which maps a title to flags."""
    commands = [
        training.create_trainer_command(context, case, f"trainer_{index}", **flags).with_turns(OUR_TURN_SECONDS)
        for index, flags in enumerate([baseline_flags, *variants.values()])
    ]
    with open_processes(*commands) as processes:
        rates = measure_step_rates(processes, context.repeat_count, context.min_turn_count)
        baseline_peak_mb, *peaks_mb = (process.read_peak_memory_mb() for process in processes)
    baseline_values, *all_values = ([case.batch * rate for rate in repeats] for repeats in rates)
    for title, values, peak_mb in zip(variants, all_values, peaks_mb, strict=True):
        peaks = peak_mb, baseline_peak_mb
        yield Comparison(f"{title}, {case.model}", IMAGES_PER_SECOND, values, baseline, baseline_values, peak_mb=peaks)


def _compare_workers(context: BenchmarkContext, case: training.Case) -> Comparison:
    """Each worker has one core and a batch of `case.batch`. The workers connect over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    cores = sorted(os.sched_getaffinity(0))

    def create_arguments(run_name: str, index: int) -> list[str]:
        command = training.create_trainer_command(context, case, run_name, **training.SGD_FLAGS)
        return ["taskset", "-c", str(cores[index]), *command.arguments]

    def format_worker(index: int) -> str:
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return shlex.join(["env", f"TF_CONFIG={config}", *create_arguments("two_workers", index)])

    script = f"{format_worker(1)} >/dev/null 2>&1 & exec {format_worker(0)}"
    commands = [  # the pair starts last: if it were suspended for a whole start-up, its heartbeats would time out
        Command(arguments, turn_seconds=PEER_TURN_SECONDS)
        for arguments in (create_arguments("one_worker", 0), ["sh", "-c", script])
    ]
    with open_processes(*commands) as processes:
        baseline_rates, rates = measure_step_rates(processes, context.repeat_count, context.min_turn_count)
    values, baseline_values = [2 * case.batch * rate for rate in rates], [case.batch * rate for rate in baseline_rates]
    title = f"Two workers with a core each, {case.model}"
    return Comparison(title, IMAGES_PER_SECOND, values, "One worker on one core", baseline_values)


def measure_trainer_settings(context: BenchmarkContext) -> Iterator[Comparison]:
    small_case, large_case = training.TUNED_CASES
    if context.smoke:
        small_case, large_case = training.SMOKE_CASE, large_case._replace(size=40, batch=2)
    variants = {
        "Muon, the default optimizer": {},
        "SGD with `--memory_efficient`": training.SGD_FLAGS | {"memory_efficient": True},
    }
    yield from _compare_variants(context, small_case, "SGD", training.SGD_FLAGS, variants)
    flags = {"checkpoint_path": f"hf:timm/{WEIGHTS}"}
    variants = {"`--trainable_scopes=logits`": {**flags, "trainable_scopes": "logits"}}
    yield from _compare_variants(context, large_case, "Fine-tuning every layer", flags, variants)
    yield _compare_workers(context, small_case)
