"""Classify as a whole process, against a timm script at its best setting for each number of photos."""

import dataclasses
import math
import pathlib
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from huggingface_hub import constants as hub_constants

from benchmarks import inputs
from benchmarks.context import (
    OUR_TURN_SECONDS,
    PEER_TURN_SECONDS,
    UNTUNED_WEIGHTS,
    WEIGHTS,
    BenchmarkContext,
    create_command,
)
from benchmarks.processes import Command, run_to_completion
from benchmarks.results import SECONDS, Comparison


class TimmSetting(NamedTuple):
    channels_last: bool
    batch_size: int = 1
    batch_per_core: bool = False
    tuned_malloc: bool = True

    def __str__(self) -> str:
        parts = [f"channels {'last' if self.channels_last else 'first'}"]
        parts += [f"{self.batch_size} images per core"] * self.batch_per_core
        parts += [f"batch {self.batch_size}"] * (not self.batch_per_core and self.batch_size > 1)
        return ", ".join(parts + ["default malloc"] * (not self.tuned_malloc))


_ONE_PHOTO_SETTINGS = [TimmSetting(last, tuned_malloc=tuned) for last in (True, False) for tuned in (True, False)]
_MANY_PHOTO_SETTINGS = [
    TimmSetting(True, 2, True),
    TimmSetting(True, 4, True),
    TimmSetting(False, 2, True),
    TimmSetting(True, 4),
]
_HUB, _TRAINING_DIRECTORY, _COLD_CACHE = "`hf:` weights", "a training directory", "`hf:` weights, cold cache"


def _list_photos(directory: pathlib.Path) -> list[pathlib.Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def _create_timm_command(context: BenchmarkContext, weights: str, path: pathlib.Path, setting: TimmSetting) -> Command:
    settings = setting._asdict() | {"weights": weights, "path": path}
    return context.create_peer_command("timm_classify", settings, setting.tuned_malloc)


def _select_fastest_setting(
    context: BenchmarkContext, path: pathlib.Path, settings: Sequence[TimmSetting]
) -> TimmSetting:
    settings = settings[:: 3 if context.smoke else 1]
    commands = [_create_timm_command(context, WEIGHTS, path, setting).with_turns(0.25) for setting in settings]
    return min(zip((process.seconds for process in run_to_completion(*commands)), settings, strict=True))[1]


def _create_our_command(context: BenchmarkContext, weights: str, path: pathlib.Path, source: str) -> Command:
    checkpoint = inputs.prepare_training_directory(context) if source == _TRAINING_DIRECTORY else f"hf:timm/{weights}"
    command = create_command("classify", path, checkpoint_path=checkpoint)
    if source != _COLD_CACHE:
        return command
    cache = context.clear_directory("cold_cache")
    environment = {"XDG_CACHE_HOME": cache, "NUMBA_CACHE_DIR": cache / "numba", "HF_HOME": hub_constants.HF_HOME}
    return dataclasses.replace(command, environment={name: str(value) for name, value in environment.items()})


def _compare_with_timm(
    context: BenchmarkContext,
    weights: str,
    path: pathlib.Path,
    sources: Sequence[str],
    setting: TimmSetting,
    repeat_count: int,
) -> Iterator[Comparison]:
    """Yields a comparison for each of `sources`. With one repeat, the processes alternate in turns."""
    photos, repeats = _list_photos(path) or [path], []
    our_turn, peer_turn = (OUR_TURN_SECONDS, PEER_TURN_SECONDS) if repeat_count == 1 else (math.inf, math.inf)
    for _ in range(repeat_count):
        commands = [_create_our_command(context, weights, path, source).with_turns(our_turn) for source in sources]
        commands.insert(1, _create_timm_command(context, weights, path, setting).with_turns(peer_turn))
        processes = run_to_completion(*commands)
        for process in processes:
            if (line_count := process.output.count("%")) < len(photos):
                raise process.create_error(f"printed {line_count} probabilities for {len(photos)} photos")
        repeats.append([process.seconds for process in processes])
    all_values = list(zip(*repeats, strict=True))
    peer_values = all_values.pop(1)
    title = f"Classify {len(photos):,} photo{'s' * (len(photos) > 1)}, {weights.partition('.')[0]}"
    for source, values in zip(sources, all_values, strict=True):
        is_headline = weights == WEIGHTS and source == _HUB
        yield Comparison(
            f"{title} from {source}", SECONDS, values, "timm", peer_values, str(setting), is_headline=is_headline
        )


def measure_classify(context: BenchmarkContext) -> Iterator[Comparison]:
    inputs.prepare_weights(context)
    photos, photo_copies = context.photo_dir, inputs.prepare_photo_copies(context)
    one_photo, sources = _list_photos(photos)[0], [_HUB, _TRAINING_DIRECTORY]
    if context.smoke:
        photos = photo_copies = context.clear_directory("photos")
        photos.mkdir()
        for path in _list_photos(context.photo_dir)[:3]:
            shutil.copy(path, photos)
    for weights, source in ((WEIGHTS, _HUB), (WEIGHTS, _TRAINING_DIRECTORY), (UNTUNED_WEIGHTS, _HUB)):
        run_to_completion(_create_our_command(context, weights, one_photo, source))  # fills our caches
    setting = _select_fastest_setting(context, one_photo, _ONE_PHOTO_SETTINGS)
    yield from _compare_with_timm(context, WEIGHTS, one_photo, sources, setting, 2 * context.repeat_count - 1)
    setting = _select_fastest_setting(context, photos, _MANY_PHOTO_SETTINGS)
    yield from _compare_with_timm(context, WEIGHTS, photos, [*sources, _COLD_CACHE], setting, context.repeat_count)
    yield from _compare_with_timm(context, WEIGHTS, photo_copies, sources, setting, 1)
    yield from _compare_with_timm(context, UNTUNED_WEIGHTS, photos, [_HUB], setting, context.repeat_count)
