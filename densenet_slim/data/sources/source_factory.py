"""Selects the reader for --dataset_name and --source."""

import functools
import os
from collections.abc import Callable

from densenet_slim.data import catalog
from densenet_slim.data.manifest import Source
from densenet_slim.data.options import ConvertOptions, SourceOptions
from densenet_slim.data.sources import class_directories, grouping, npz
from densenet_slim.data.sources.public import cifar, download, idx, imagenet, svhn
from densenet_slim.data.sources.tables import csv_file
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_READERS: dict[str, Callable[[str], Source]] = {
    "cifar10": functools.partial(cifar.read_source, "cifar10"),
    "cifar100": functools.partial(cifar.read_source, "cifar100"),
    "fashion_mnist": functools.partial(idx.read_source, "fashion_mnist"),
    "flowers": class_directories.read_source,
    "imagenet": imagenet.read_source,
    "mnist": functools.partial(idx.read_source, "mnist"),
    "svhn": svhn.read_source,
}


def is_user_dataset(name: str) -> bool:
    """Returns whether the source of `name` is the user's class directories or CSV, and not a public data set."""
    return name not in _READERS and not name.startswith(catalog.TFDS_PREFIX)


def check_options(name: str, options: ConvertOptions) -> None:
    """Raises UserError for a flag in `options` that does not apply to the data set `name`."""
    if is_user_dataset(name) and not options.source:
        raise UserError(f"--dataset_name={name} needs --source: class directories or a CSV")
    if name.startswith(catalog.TFDS_PREFIX) and options.source:
        raise UserError(f"--source does not apply to {name}, which TFDS prepares itself")
    if not is_user_dataset(name):
        options.csv.check_unused("--source is a CSV")
        options.layout.check_unused()


def read_source(name: str, options: ConvertOptions) -> Source:
    """Reads `options.source` as the data set `name`, or downloads that data set if there is no source."""
    if not options.source:
        if name == "imagenet":
            raise UserError("downloading ImageNet requires an account; pass its tar files or directories as --source")
        return download.read_source(name)
    path = files.make_absolute(options.source)
    if is_user_dataset(name):
        return read_user_source(path, SourceOptions(options.csv, layout=options.layout))
    _check_local_path(path)
    if name == "flowers" and not os.path.isdir(path):
        raise UserError(f"{path} is a file; extract it, and pass the flower_photos directory")
    return _READERS[name](path)


def read_user_source(path: str, options: SourceOptions | None = None, flag: str = "source") -> Source:
    """Reads the directory, table or .npz file at the local `path`, which is the value of --`flag`.

    Raises UserError for anything else, or for an option that does not apply.
    """
    _check_local_path(path)
    options = options or SourceOptions()
    if os.path.isdir(path):
        options.layout.check_unused(allowed=["group_pattern", "masks"])
        return grouping.add_path_groups(class_directories.read_source(path, options, flag), options)
    if path.lower().endswith(".npz") and not options.version_1:
        options.csv.check_unused(f"--{flag} is a CSV", allowed=["label_mode"])
        options.layout.check_unused(allowed=["image_key", "label_key"])
        return npz.read_source(path, options)
    if path.lower().endswith((".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2")):
        raise UserError(f"{path} is an archive; extract it or, for a public data set, add its --dataset_name")
    options.layout.check_unused(allowed=["group_pattern"])
    return grouping.add_path_groups(csv_file.read_source(path, options), options)


def _check_local_path(path: str) -> None:
    if files.is_remote(path):
        raise UserError(f"{path} contains no converted data, and images to convert must be on a local disk")
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist")
