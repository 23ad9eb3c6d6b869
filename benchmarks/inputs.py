"""The suites' input files. Each is created in the work directory on first use, and then kept."""

import functools
import itertools
import pathlib
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.context import IMAGE_SIZES, UNTUNED_WEIGHTS, WEIGHTS, BenchmarkContext, create_command
from benchmarks.processes import Command, run_to_completion

InputFn = Callable[[BenchmarkContext], pathlib.Path]
INPUT_FUNCTIONS: list[InputFn] = []
PHOTO_COPY_COUNT = 10


def _cache_directory(write_files: Callable[[BenchmarkContext, pathlib.Path], None]) -> InputFn:
    """Turns a function that fills a directory into one that returns it, and fills it only if it is missing."""

    @functools.wraps(write_files)
    def get_directory(context: BenchmarkContext) -> pathlib.Path:
        directory = context.work_dir / write_files.__name__.removeprefix("prepare_")
        if not directory.exists():
            staging_directory = context.clear_directory(directory.name)
            staging_directory.mkdir()
            write_files(context, staging_directory)
            staging_directory.rename(directory)
        return directory

    INPUT_FUNCTIONS.append(get_directory)
    return get_directory


def read_cifar_batches(context: BenchmarkContext, pattern: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the images [N, 32, 32, 3] and labels [N] of the batch files whose names match `pattern`."""
    paths = sorted(context.cifar_dir.glob(f"{pattern}.bin"))
    records = np.concatenate([np.fromfile(path, np.uint8).reshape(-1, 3073) for path in paths])
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), records[:, 0].astype(np.int64)


@_cache_directory
def prepare_cifar_records(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """Our records of CIFAR-10."""
    run_to_completion(
        create_command("convert", dataset_name="cifar10", source=context.cifar_dir, dataset_dir=directory)
    )


@_cache_directory
def prepare_cifar_arrays(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """CIFAR-10 as arrays.npz, which the peers load without decoding."""
    arrays: dict[str, Any] = {}
    for split, pattern in (("train", "data_batch_*"), ("test", "test_batch")):
        arrays[split], arrays[f"{split}_labels"] = read_cifar_batches(context, pattern)
    np.savez(directory / "arrays.npz", **arrays)


@_cache_directory
def prepare_photo_copies(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """PHOTO_COPY_COUNT copies of the photos, each in a class directory."""
    for index in range(PHOTO_COPY_COUNT):
        shutil.copytree(context.photo_dir, directory / str(index))


@_cache_directory
def prepare_classified_photos(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """3,000 copies of the photos, as I/J/K.jpg: 300 in each directory I, and 10 in each J."""
    for indices, path in zip(np.ndindex(10, 30, 10), itertools.cycle(sorted(context.photo_dir.iterdir()))):
        (target := directory.joinpath(*map(str, indices)).with_suffix(".jpg")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)


@_cache_directory
def prepare_runtime_models(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """WEIGHTS/timm_float.onnx for each entry of IMAGE_SIZES. The runtimes keep their optimized models beside it."""
    for weights, size in IMAGE_SIZES.items():
        flags = [f"--output_dir={directory / weights}", f"--model={weights}", f"--image_size={size}"]
        run_to_completion(Command([context.peer_python, "-m", "benchmarks.peers.timm_export", *flags]))


@_cache_directory
def prepare_photo_records(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """Our records of the photos' copies."""
    source = prepare_photo_copies(context)
    run_to_completion(create_command("convert", source=source, dataset_dir=directory, validation_fraction=0))


@_cache_directory
def prepare_weights(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """Downloads the weights to the Hub's cache, where the peers read them offline. `directory` stays empty."""
    script = "import sys, timm\nfor name in sys.argv[1:]: timm.create_model(name, pretrained=True)"
    run_to_completion(Command([context.peer_python, "-c", script, WEIGHTS, UNTUNED_WEIGHTS]))


@_cache_directory
def prepare_training_directory(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """A run that has fine-tuned WEIGHTS for one step."""
    flags = {"dataset_dir": prepare_photo_records(context), "checkpoint_path": f"hf:timm/{WEIGHTS}"}
    limits = {"batch_size": 2, "max_number_of_steps": 1, "validation_fraction": 0}
    run_to_completion(create_command("train", train_dir=directory, **flags, **limits))


@_cache_directory
def prepare_timm_exports(context: BenchmarkContext, directory: pathlib.Path) -> None:
    """timm_float.onnx and timm_int8.onnx."""
    flags = [f"--output_dir={directory}", f"--images={context.photo_dir}", f"--model={WEIGHTS}"]
    run_to_completion(Command([context.peer_python, "-m", "benchmarks.peers.timm_export", *flags]))
