"""Prediction in float32, against timm's ONNX export in ONNX Runtime and in OpenVINO."""

import dataclasses
import math
import pathlib
import sys
from collections.abc import Iterator, Sequence

from huggingface_hub import constants as hub_constants

from benchmarks import inputs
from benchmarks.context import (
    IMAGE_SIZES,
    OUR_TURN_SECONDS,
    PEER_TURN_SECONDS,
    UNTUNED_WEIGHTS,
    WEIGHTS,
    BenchmarkContext,
    create_command,
)
from benchmarks.processes import Command, measure_step_rates, open_processes, run_to_completion
from benchmarks.results import IMAGES_PER_SECOND, SECONDS, Comparison

_RUNTIMES = ("ONNX Runtime", "OpenVINO")
_HUB, _TRAINING_DIRECTORY, _COLD_CACHE = "`hf:` weights", "a training directory", "`hf:` weights, cold cache"


@dataclasses.dataclass(frozen=True)
class _Peer:
    runtime: str
    tuned_malloc: bool = True
    extra_thread_count: int = 0  # beyond one for each core, so that decoding overlaps with the network

    def describe_setting(self) -> str:
        parts = ["default malloc"] * (not self.tuned_malloc) + ["decoding threads"] * bool(self.extra_thread_count)
        return ", ".join(parts)

    def create_command(
        self, context: BenchmarkContext, path: pathlib.Path, weights: str = WEIGHTS, loop: str | None = None
    ) -> Command:
        model = inputs.prepare_runtime_models(context) / weights / "timm_float.onnx"
        settings = vars(self) | {"model": model, "size": IMAGE_SIZES[weights], "path": path, "loop": loop}
        return context.create_peer_command("runtime_classify", settings, self.tuned_malloc)


def _list_photos(path: pathlib.Path) -> list[pathlib.Path]:
    return sorted(each for each in path.rglob("*") if each.is_file()) or [path]


def _create_our_command(context: BenchmarkContext, path: pathlib.Path, source: str) -> Command:
    checkpoint = inputs.prepare_training_directory(context) if source == _TRAINING_DIRECTORY else f"hf:timm/{WEIGHTS}"
    command = create_command("classify", path, checkpoint_path=checkpoint)
    if source != _COLD_CACHE:
        return command
    cache = context.clear_directory("cold_cache")
    environment = {"XDG_CACHE_HOME": cache, "NUMBA_CACHE_DIR": cache / "numba", "HF_HOME": hub_constants.HF_HOME}
    return dataclasses.replace(command, environment={name: str(value) for name, value in environment.items()})


def _compare_processes(
    context: BenchmarkContext, path: pathlib.Path, sources: Sequence[str], peers: Sequence[_Peer], repeat_count: int
) -> list[Comparison]:
    """Returns a comparison for each source and then each peer. On several photos, the processes alternate in turns."""
    photo_count, repeats = len(_list_photos(path)), []
    our_turn, peer_turn = (OUR_TURN_SECONDS, PEER_TURN_SECONDS) if photo_count > 1 else (math.inf, math.inf)
    for _ in range(repeat_count):
        commands = [_create_our_command(context, path, source).with_turns(our_turn) for source in sources]
        commands += [peer.create_command(context, path).with_turns(peer_turn) for peer in peers]
        processes = run_to_completion(*commands)
        for process in processes:
            if (line_count := process.output.count("%")) < photo_count:
                raise process.create_error(f"printed {line_count} probabilities for {photo_count} photos")
        repeats.append([process.seconds for process in processes])
    columns = list(zip(*repeats, strict=True))
    title = f"Classify {photo_count:,} photo{'s' * (photo_count > 1)}, {WEIGHTS.partition('.')[0]} from"
    return [
        Comparison(
            f"{title} {source}",
            SECONDS,
            ours,
            peer.runtime,
            theirs,
            peer.describe_setting(),
            is_headline=source == _HUB and repeat_count > 1,
        )
        for source, ours in zip(sources, columns, strict=False)
        for peer, theirs in zip(peers, columns[len(sources) :], strict=True)
    ]


def _create_loop(weights: str, photo: pathlib.Path, mode: str, batch_size: int = 1, process_count: int = 1) -> Command:
    arguments = f"hf:timm/{weights}", IMAGE_SIZES[weights], photo, mode, batch_size, process_count
    return Command([sys.executable, "-m", "benchmarks.predict_loop", *map(str, arguments)])


def _measure_loops(
    context: BenchmarkContext, *commands: Command, turn_seconds: float = OUR_TURN_SECONDS
) -> list[list[float]]:
    with open_processes(*(command.with_turns(turn_seconds) for command in commands)) as processes:
        return measure_step_rates(processes, context.repeat_count, context.min_turn_count)


def _measure_loaded_models(context: BenchmarkContext, photo: pathlib.Path) -> Iterator[Comparison]:
    for weights, mode in ((WEIGHTS, "network"), (WEIGHTS, "file"), (UNTUNED_WEIGHTS, "network")):
        peers = (_Peer(runtime).create_command(context, photo, weights, mode) for runtime in _RUNTIMES)
        rates, *peer_rates = _measure_loops(context, _create_loop(weights, photo, mode), *peers)
        title = f"One {'file' if mode == 'file' else 'resized image'}, {weights.partition('.')[0]} loaded"
        for runtime, theirs in zip(_RUNTIMES, peer_rates, strict=True):
            case, is_headline = f"{title}, {IMAGE_SIZES[weights]} px", (weights, mode) == (WEIGHTS, "network")
            yield Comparison(case, IMAGES_PER_SECOND, rates, runtime, theirs, is_headline=is_headline)
    for batch_size in (1, 8):
        commands = (_create_loop(WEIGHTS, photo, "network", batch_size, count) for count in (2, 1))
        two, one = _measure_loops(context, *commands, turn_seconds=1)
        yield Comparison(
            f"Two of our processes at once, batch {batch_size}", IMAGES_PER_SECOND, two, "One process", one
        )


def measure_classify(context: BenchmarkContext) -> Iterator[Comparison]:
    all_photos = inputs.prepare_classified_photos(context)
    photo, sources = _list_photos(context.photo_dir)[0], [_HUB, _TRAINING_DIRECTORY]
    small_set, medium_set, large_set = (
        [all_photos / "0/0"] * 3 if context.smoke else [context.photo_dir, all_photos / "0", all_photos]
    )
    peers = [_Peer(runtime, tuned_malloc) for runtime in _RUNTIMES for tuned_malloc in (True, False)]
    _compare_processes(context, photo, sources, peers[::2], 1)  # fills every side's caches
    yield from _compare_processes(context, photo, sources, peers, 3 * context.repeat_count)
    yield from _measure_loaded_models(context, photo)
    peers = [_Peer(runtime, extra_thread_count=count) for runtime in _RUNTIMES for count in (0, 2)]
    trials = run_to_completion(*(peer.create_command(context, small_set).with_turns(0.25) for peer in peers))
    seconds = {peer: process.seconds for peer, process in zip(peers, trials, strict=True)}
    peers = [min((peer for peer in peers if peer.runtime == runtime), key=seconds.__getitem__) for runtime in _RUNTIMES]
    yield from (comparisons := _compare_processes(context, medium_set, [_HUB], peers, context.repeat_count))
    fastest = [min(zip(comparisons, peers, strict=True), key=lambda pair: sum(pair[0].peer_values))[1]]
    yield from _compare_processes(context, large_set, [_HUB], fastest, 1)
    yield from _compare_processes(context, medium_set, [_COLD_CACHE], fastest, 1)
