"""Selects the reader for --dataset_name and --source."""

import functools
import os
from collections.abc import Callable

from densenet_slim.data import catalog
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.settings import ARRAYS, GROUP_SETTINGS, TABLE, ConvertOptions, DataSettings
from densenet_slim.data.sources import class_directories, npz, path_patterns
from densenet_slim.data.sources.public import cifar, download, idx, imagenet, svhn
from densenet_slim.data.sources.tables import csv_file
from densenet_slim.utils import files, progress
from densenet_slim.utils.errors import InapplicableSettingError, UserError

_READERS: dict[str, Callable[[str], Manifest]] = {
    "cifar10": functools.partial(cifar.read_manifest, "cifar10"),
    "cifar100": functools.partial(cifar.read_manifest, "cifar100"),
    "fashion_mnist": functools.partial(idx.read_manifest, "fashion_mnist"),
    "flowers": functools.partial(class_directories.read_manifest, settings=DataSettings()),
    "imagenet": imagenet.read_manifest,
    "mnist": functools.partial(idx.read_manifest, "mnist"),
    "svhn": svhn.read_manifest,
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
        options.restrict(None)
        if options.label_mode or options.manifest_file:
            raise UserError(f"--label_mode and --manifest_file apply to your own images, not to --dataset_name={name}")


def read_manifest(name: str, options: ConvertOptions) -> Manifest:
    """Reads `options.source` as the data set `name`, or downloads that data set if there is no source."""
    if not options.source:
        if name == "imagenet":
            raise UserError("downloading ImageNet requires an account; pass its tar files or directories as --source")
        return download.read_manifest(name)
    path = files.make_absolute(options.source)
    if is_user_dataset(name):
        return read_user_manifest(path, options.data_settings)
    _check_local_path(path)
    if name == "flowers" and not os.path.isdir(path):
        raise UserError(f"{path} is a file; extract it, and pass the flower_photos directory")
    return _READERS[name](path)


def read_user_manifest(path: str, settings: DataSettings) -> Manifest:
    """Reads the directory, table or .npz file at the local `path`, without the inherited settings that do not apply.

    Raises:
        UserError: For another kind of path, invalid contents, or a given setting that does not apply.
    """
    _check_local_path(path)
    if os.path.isfile(path) and path.lower().endswith((".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2")):
        raise UserError(f"{path} is an archive; extract it or, for a public data set, add its --dataset_name")
    try:
        if os.path.isdir(path):
            return path_patterns.add_path_groups(class_directories.read_manifest(path, settings))
        if path.lower().endswith(".npz"):
            return npz.read_manifest(path, settings.restrict(ARRAYS))
        return path_patterns.add_path_groups(csv_file.read_manifest(path, settings.restrict(TABLE)))
    except InapplicableSettingError as error:
        if error.name not in settings.inherited:
            raise
        if error.name in GROUP_SETTINGS:
            progress.print_message(f"Not using the run's {error}")
        return read_user_manifest(path, settings.remove([error.name]))


def _check_local_path(path: str) -> None:
    if files.is_remote(path):
        raise UserError(f"{path} contains no converted data, and images to convert must be on a local disk")
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist")
