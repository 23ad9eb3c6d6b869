"""Writes a manifest as a CSV, which every command takes as a source."""

import dataclasses
import os
import shlex

import numpy as np

from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import CHUNK_SIZE, Manifest
from densenet_slim.utils import files, progress, text
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard


def write_manifest(manifest: Manifest, path: str, guard: OutputGuard) -> None:
    """Writes the CSV `path`. Images that are arrays become files in a directory beside it.

    Raises:
        UserError: If an output would replace an input or an edited file.
    """
    if files.is_remote(path) or not path.lower().endswith(".csv"):
        raise UserError(f"--manifest_file={path} must be a local path that ends in .csv")
    (directory, filename), image_directory = os.path.split(path), f"{path[:-4]}_images"
    outputs = [path] if all(manifest.names) else [path, image_directory]
    guard.check(outputs)
    with files.write_atomically(directory, [filename]) as staging:
        if image_directory in outputs:
            os.mkdir(staged_directory := os.path.join(staging, os.path.basename(image_directory)))

            def save_image(row: int) -> str:
                suffix, content = decoding.encode_array(np.asarray(manifest.read_row(row)))
                files.write_bytes(os.path.join(staged_directory, name := f"{row:07d}{suffix}"), content)
                return os.path.join(image_directory, name)

            names = list(progress.parallel_map(save_image, range(len(manifest.labels)), CHUNK_SIZE))
            manifest = dataclasses.replace(manifest, names=names)
        with open(os.path.join(staging, filename), "w", encoding="utf-8", newline="") as file:
            text.write_csv(file, manifest.iterate_csv_rows(directory))
    guard.record(outputs)
    flags = shlex.join([f"--dataset_dir={path}", *manifest.list_csv_flags()])
    progress.print_message(f"Wrote the manifest of {len(manifest.labels):,} images. To train on it, pass {flags}")
