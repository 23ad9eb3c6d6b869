"""Our ONNX and LiteRT exports at batch 1, against timm's float and int8 exports in ONNX Runtime."""

import pathlib
import sys
from collections.abc import Iterator

from benchmarks import inputs
from benchmarks.context import TUNED_MALLOC, WEIGHTS, BenchmarkContext, create_command
from benchmarks.processes import Command, measure_step_rates, open_processes, run_to_completion
from benchmarks.results import IMAGES_PER_SECOND, Comparison

_RUNTIMES = {"onnx": "ONNX Runtime", "tflite": "LiteRT"}
_ENVIRONMENT = {"GLIBC_TUNABLES": TUNED_MALLOC, "ORT_DISABLE_TELEMETRY": "1"}


def _write_export(context: BenchmarkContext, path: pathlib.Path, precision: str) -> pathlib.Path:
    flags: dict[str, object] = {"image_size": 32} if context.smoke else {}
    if precision == "int8":  # its speed does not depend on the number of calibration images
        flags |= {"int8": True, "calibration_images": 4, "check_images": 5, "min_agreement": 0}
        flags |= {"dataset_dir": inputs.prepare_photo_records(context)}
    run_to_completion(create_command("export", checkpoint_path=f"hf:timm/{WEIGHTS}", output_file=path, **flags))
    return path


def measure_exports(context: BenchmarkContext) -> Iterator[Comparison]:
    directory, peer_directory = context.clear_directory("exports"), inputs.prepare_timm_exports(context)
    directory.mkdir()
    paths = {}
    for precision in ("float", "int8"):
        for suffix in _RUNTIMES:
            paths[precision, suffix] = _write_export(context, directory / f"{precision}.{suffix}", precision)
        paths[precision, "timm"] = peer_directory / f"timm_{precision}.onnx"
    commands = [
        Command([sys.executable, "-m", "benchmarks.export_loop", str(path)], _ENVIRONMENT, turn_seconds=0.5)
        for path in paths.values()
    ]
    with open_processes(*commands) as processes:
        all_rates = measure_step_rates(processes, 2 * context.repeat_count - 1, context.min_turn_count)
    rates = dict(zip(paths, all_rates, strict=True))
    for precision, peer_precision in (("float", "float"), ("int8", "float"), ("int8", "int8")):
        for suffix, runtime in _RUNTIMES.items():
            yield Comparison(
                f"Our {precision} export in {runtime}, batch 1",
                IMAGES_PER_SECOND,
                rates[precision, suffix],
                f"timm's {peer_precision} export",
                rates[peer_precision, "timm"],
            )
