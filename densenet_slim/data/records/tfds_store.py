"""Locates and prepares the records of TensorFlow Datasets (TFDS)."""

import os
import re
from typing import Any

from densenet_slim import tasks
from densenet_slim.data import catalog
from densenet_slim.data.records import schema
from densenet_slim.data.records.record_store import RecordStore
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_INFO_FILENAME = "dataset_info.json"
_FILENAME_KEYS = ("file_name", "image/filename", "filename", "id")


def get_default_data_dir() -> str:
    """Returns $TFDS_DATA_DIR, or else ~/tensorflow_datasets."""
    return files.make_absolute(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def open_prepared(name: str, data_dir: str) -> RecordStore:
    """Opens NAME[/CONFIG][:VERSION] under `data_dir` without downloading. Raises UserError if it is not prepared."""
    directory = _find_version_directory(name, data_dir)
    if directory is None:
        raise UserError(
            f"{data_dir} contains no prepared TFDS data set {name!r}; prepare it with "
            f"download_and_convert_data.py --dataset_name=tfds:{name} --dataset_dir={data_dir}"
        )
    import tensorflow_datasets as tfds

    try:
        info = tfds.builder_from_directory(directory).info
    except Exception as error:  # TFDS propagates the exceptions of its JSON and protobuf parsers.
        raise UserError(f"TFDS cannot read {directory}: {error}") from None
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UserError(f"{directory} is in TFDS's {info.file_format.value} format; prepare it as tfrecord")
    image_key, label_key = _find_feature_keys(name, info)
    features = dict(info.features.items())
    filename_keys = [key for key in _FILENAME_KEYS if isinstance(features.get(key), tfds.features.Text)]
    layout = schema.Layout(image_key, label_key, next(iter(filename_keys), schema.Layout.filename), default_label=-1)
    shards = {str(name): list(map(os.fspath, split.filepaths)) for name, split in info.splits.items()}
    counts = {str(name): split.num_examples for name, split in info.splits.items()}
    task = tasks.create_task(features[label_key].names)
    return RecordStore(catalog.TFDS_PREFIX + name, directory, task, layout, shards, record_counts=counts)


def prepare_dataset(name: str, data_dir: str) -> RecordStore:
    """Downloads and prepares `name` with TFDS unless `data_dir` has it, and opens it. Raises UserError on failure."""
    if _find_version_directory(name, data_dir) is None:
        import tensorflow_datasets as tfds

        try:
            builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
            _find_feature_keys(name, builder.info)  # Rejects other tasks before the download.
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config, file_format="tfrecord")
        except UserError:
            raise
        except tfds.core.DatasetNotFoundError:
            raise UserError(f"TFDS has no data set {name!r}") from None
        except Exception as error:  # Each builder has its own exception types.
            raise UserError(f"TFDS could not prepare {name}: {error}") from None
    return open_prepared(name, data_dir)


def _find_version_directory(name: str, data_dir: str) -> str | None:
    """Returns the directory of the newest prepared version that matches `name`, or None."""
    parts = re.fullmatch(r"(\w+(?:/[\w.-]+)?)(?::([\d.*]+))?", name)
    if parts is None:
        raise UserError(f"{name!r} is not a TFDS name; write tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:VERSION")
    root, version = os.path.join(data_dir, parts[1]), parts[2] or "*"
    if not files.is_directory(root):
        return None
    if versions := _list_versions(root, version):
        return versions[-1]
    configs = [path for path in files.list_matching_files(root, "*") if _list_versions(path, version)]
    if len(configs) > 1:
        names = [os.path.basename(path.rstrip("/")) for path in configs]
        raise UserError(f"{root} contains the configs {', '.join(names)}; name one, as tfds:{name}/{names[0]}")
    return _list_versions(configs[0], version)[-1] if configs else None


def _list_versions(directory: str, pattern: str) -> list[str]:
    if not files.is_directory(directory):
        return []
    versions = []
    for path in files.list_matching_files(directory, pattern):
        version = re.search(r"[/\\](\d+)\.(\d+)\.(\d+)[/\\]?$", path)
        if version and files.exists(os.path.join(path, _INFO_FILENAME)):
            versions.append((tuple(map(int, version.groups())), path))
    return [path for _, path in sorted(versions)]


def _find_feature_keys(name: str, info: Any) -> tuple[str, str]:
    """Returns the image and label keys: the supervised keys, else 'image' and 'label', else the only candidates."""
    import tensorflow_datasets as tfds

    features = dict(info.features.items()) if isinstance(info.features, tfds.features.FeaturesDict) else {}
    keys = []
    for feature_type, default_key in ((tfds.features.Image, "image"), (tfds.features.ClassLabel, "label")):
        candidates = [key for key, feature in features.items() if isinstance(feature, feature_type)]
        preferred = [key for key in (*(info.supervised_keys or ()), default_key) if key in candidates]
        if not preferred and len(candidates) != 1:
            raise UserError(f"tfds:{name} does not have one image and one class; its features: {', '.join(features)}")
        keys.append((preferred or candidates)[0])
    return keys[0], keys[1]
