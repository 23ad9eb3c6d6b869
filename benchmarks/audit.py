"""Measures what `densenet-slim audit` finds in CIFAR-10 with planted faults, and how its analysis scales.

python -m benchmarks.audit detection --cifar_binary=DIR [--batch=1] [--seed=100]
python -m benchmarks.audit scaling [--class_count=10]
"""

import argparse
import csv
import io
import json
import pathlib
import resource
import sys
import tempfile
import time
from typing import Any

import numpy as np
from PIL import Image

import densenet_slim
from benchmarks.processes import Command, run_to_completion

IMAGE_COUNT, CHANGED_COUNT, COPY_COUNT = 5000, 250, 100
COPY_KINDS = ("resized", "recompressed", "cropped")
SCALING_COUNTS = (12_500, 25_000, 50_000, 100_000)


def read_cifar_batch(directory: pathlib.Path, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first IMAGE_COUNT images and labels of a training batch."""
    records = np.fromfile(directory / f"data_batch_{batch}.bin", np.uint8).reshape(-1, 3073)[:IMAGE_COUNT]
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0].astype(int)


def change_labels(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Returns `labels` with CHANGED_COUNT of them set to another class."""
    changed, rows = labels.copy(), random.choice(len(labels), CHANGED_COUNT, replace=False)
    changed[rows] = (labels[rows] + random.integers(1, 10, CHANGED_COUNT)) % 10
    return changed


def make_copy(pixels: np.ndarray, kind: str, random: np.random.Generator) -> Image.Image:
    """Resizes to 20 to 64 pixels, compresses at JPEG quality 30 to 90, or crops up to 3 pixels from each side."""
    image = Image.fromarray(pixels)
    if kind == "resized":
        return image.resize((int(random.choice([20, 24, 28, 40, 48, 64])),) * 2, Image.Resampling.BILINEAR)
    if kind == "recompressed":
        image.save(buffer := io.BytesIO(), "JPEG", quality=int(random.integers(30, 91)))
        return Image.open(buffer)
    left, top, right, bottom = random.permutation([random.integers(1, 4), *random.integers(0, 4, 3)]).tolist()
    return image.crop((left, top, 32 - right, 32 - bottom))


def audit_images(directory: pathlib.Path, rows: list[tuple[Image.Image, int, str]]) -> Any:
    """Audits (image, label, split) rows with default settings. An image's path is '<row>.png'."""
    (directory / "source").mkdir(parents=True)
    with open(directory / "source" / "labels.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for index, (image, label, split) in enumerate(rows):
            image.save(directory / "source" / f"{index}.png")
            writer.writerow([f"{index}.png", f"class{label}", split])
    densenet_slim.convert_dataset(source=directory / "source" / "labels.csv", dataset_dir=directory / "data")
    return densenet_slim.audit_dataset(dataset_dir=directory / "data", audit_dir=directory / "audit")


def get_row(image: Any) -> int:
    return int(pathlib.Path(image.path).stem)


def measure_label_errors(directory: pathlib.Path, pixels: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, Any]:
    given = change_labels(labels, np.random.default_rng(seed))
    start = time.monotonic()
    result = audit_images(directory, [(Image.fromarray(each), given[row], "train") for row, each in enumerate(pixels)])
    is_changed = (given != labels)[[get_row(image) for image in result.images]]
    return {
        "precision_at_250": is_changed[np.argsort(-result.label_error_probabilities)[:CHANGED_COUNT]].mean(),
        "reported_label_errors": len(result.label_errors),
        "changed_among_reported": sum(int(is_changed[error.image.index]) for error in result.label_errors),
        "outliers": len(result.outliers),
        "seconds": round(time.monotonic() - start),
    }


def measure_duplicates(directory: pathlib.Path, pixels: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, Any]:
    """The copies are the test split. `other_pairs` lists every pair of originals that share a set."""
    random = np.random.default_rng(seed)
    originals = random.choice(len(pixels), COPY_COUNT, replace=False).tolist()
    kinds = [COPY_KINDS[index % len(COPY_KINDS)] for index in range(COPY_COUNT)]
    rows = [(Image.fromarray(each), label, "train") for each, label in zip(pixels, labels, strict=True)]
    rows += [
        (make_copy(pixels[row], kind, random), labels[row], "test") for row, kind in zip(originals, kinds, strict=True)
    ]
    sets = [{get_row(image) for image in each.images} for each in audit_images(directory, rows).duplicate_sets]
    is_found = [any({row, len(pixels) + index} <= each for each in sets) for index, row in enumerate(originals)]
    sources = [sorted({row if row < len(pixels) else originals[row - len(pixels)] for row in each}) for each in sets]
    return {
        "copies_found": sum(is_found),
        "missed_kinds": [kind for kind, found in zip(kinds, is_found, strict=True) if not found],
        "other_pairs": [(first, second) for each in sources for first in each for second in each if first < second],
    }


def measure_analysis(image_count: int, class_count: int) -> dict[str, Any]:
    """Analyzes synthetic embeddings of 1,024 channels and smooth thumbnails, of which 1% are noisy copies."""
    from scipy import ndimage

    from densenet_slim.audit import analysis

    baseline_kb, random = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, np.random.default_rng(0)
    labels, copy_count = random.integers(0, class_count, image_count), image_count // 100
    centers, basis = random.standard_normal((class_count, 128), "f4"), random.standard_normal((128, 1024), "f4")
    latents = 0.5 * centers[labels] + random.standard_normal((image_count, 128), "f4")
    fields = ndimage.gaussian_filter(random.standard_normal((image_count, 32, 32), "f4"), (0, 2, 2))
    for array, noise in ((latents, 0.5), (fields, 0.02)):
        array[:copy_count] = array[-copy_count:] + random.normal(0, noise, array[:copy_count].shape)
    labels[:copy_count], thumbnails = labels[-copy_count:], np.clip(fields * 300 + 128, 0, 255).astype(np.uint8)
    del fields, array
    hashes = np.arange(image_count, dtype=np.uint64)
    arrays = analysis.ImageArrays(latents @ basis, thumbnails, labels[:, None], hashes, np.zeros_like(hashes))
    start, cpu_start = time.monotonic(), time.process_time()
    set_ids = analysis.analyze_images(arrays).duplicates.set_ids
    return {
        "images": image_count,
        "seconds": round(time.monotonic() - start, 1),
        "cpu_seconds": round(time.process_time() - cpu_start, 1),
        "peak_mb_above_imports": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline_kb) >> 10,
        "copy_recall": (set_ids[:copy_count] == set_ids[-copy_count:]).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("detection", "scaling"))
    parser.add_argument("--cifar_binary", type=pathlib.Path, help="the directory of data_batch_1.bin")
    parser.add_argument("--batch", type=int, default=1, help="the training batch; the defaults were tuned on batch 5")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--work_dir", type=pathlib.Path, help="a new directory that keeps the data and the reports")
    parser.add_argument("--class_count", type=int, default=10)
    parser.add_argument("--image_count", type=int, help="scaling: measure only this size, in this process")
    arguments = parser.parse_args()
    if arguments.suite == "detection":
        if not arguments.cifar_binary:
            parser.error("detection needs --cifar_binary")
        pixels, labels = read_cifar_batch(arguments.cifar_binary, arguments.batch)
        with tempfile.TemporaryDirectory() as temporary_directory:
            for measure in (measure_label_errors, measure_duplicates):
                directory = (arguments.work_dir or pathlib.Path(temporary_directory)) / measure.__name__
                print(json.dumps(measure(directory, pixels, labels, arguments.seed)), flush=True)
    elif arguments.image_count:
        print(json.dumps(measure_analysis(arguments.image_count, arguments.class_count)))
    else:
        for image_count in SCALING_COUNTS:
            flags = [f"--image_count={image_count}", f"--class_count={arguments.class_count}"]
            (process,) = run_to_completion(Command([sys.executable, "-m", "benchmarks.audit", "scaling", *flags]))
            print(process.output, end="", flush=True)


if __name__ == "__main__":
    main()
