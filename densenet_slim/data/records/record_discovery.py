"""Opens TFRecords of an unregistered data set: finds their splits, feature keys and class names."""

import dataclasses
import os
import re
from collections.abc import Sequence

from densenet_slim import tasks
from densenet_slim.data import catalog
from densenet_slim.data.images import decoding
from densenet_slim.data.records import indexing, metadata, schema
from densenet_slim.data.records.record_store import RecordStore
from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources import split_names
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

_SHARD_FILENAME = re.compile(r"[^.].*\.(tfrec|tfrecords?|records?)(-\d+-of-\d+)?|[^.]+-\d+-of-\d+", re.I)
_IMAGE_KEYS = (schema.Layout.image, "image", "image_raw", "img")
_LABEL_KEYS = (schema.Layout.label, "label", "target", "class")
_FILENAME_KEYS = (schema.Layout.filename, "image_name", "filename", "file_name", "id")


def find_shards(directory: str, name: str | None = None) -> list[str]:
    """Returns the record files in `directory`, or else in its split directories if it contains no images.

    With `name`, only the files whose names start with it and a separator are returned.
    """
    names = files.list_directory(directory)
    shards = [os.path.join(directory, name) for name in names if _SHARD_FILENAME.fullmatch(name)]
    if not shards:
        split_paths = [
            os.path.join(directory, name) for name in names if "." not in name and split_names.find_split(name)
        ]
        shards = [path for parent in filter(files.is_directory, split_paths) for path in _list_shards(parent)]
        if shards and not files.is_remote(directory) and decoding.find_images([directory]):
            return []
    return [path for path in shards if not name or re.match(f"{re.escape(name)}[-_.]", os.path.basename(path))]


def open_records(directory: str, paths: Sequence[str], options: DataSettings) -> RecordStore:
    """Opens the result of `find_shards`. A split whose first record has no label is omitted.

    Raises:
        UserError: The files belong to several data sets, or their keys are unknown or ambiguous.
    """
    shards, is_unsplit = _group_by_split(directory, paths)
    layout = _detect_layout(next(iter(shards.values())), options)
    store = RecordStore(
        catalog.GENERIC_DATASET_NAME, directory, tasks.create_task([]), layout, shards, is_unsplit=is_unsplit
    )
    shards = {split: paths for split, paths in shards.items() if store.is_labeled(split)}
    if not shards:
        raise UserError(f"the records in {directory} are unlabeled: {layout.label!r} is -1")
    keys = {name: value for name, value in options.encode().items() if name.endswith("_key")}
    return dataclasses.replace(
        store, shards=shards, settings=keys, task=tasks.create_task(_read_class_names(directory, shards, layout))
    )


def _list_shards(directory: str) -> list[str]:
    names = filter(_SHARD_FILENAME.fullmatch, files.list_directory(directory))
    return [os.path.join(directory, name) for name in names]


def _group_by_split(directory: str, paths: Sequence[str]) -> tuple[dict[str, list[str]], bool]:
    """Returns the shards of each split, and whether no name states a split."""
    splits, prefixes = {}, set()
    for path in paths:
        parent, filename = os.path.split(path)
        name = filename if parent == directory.rstrip("/") else os.path.basename(parent)
        splits[path] = split_names.find_split(name)
        prefixes.add(split_names.get_prefix(name))
    if len(prefixes) > 1 or (None in splits.values() and any(splits.values())):
        examples = format_truncated_list([os.path.relpath(path, directory) for path in paths])
        raise UserError(
            f"{directory} has records of several data sets, or some without a split in their names ({examples}); "
            "pass their common prefix as --dataset_name"
        )
    shards = {split: [path for path in paths if (splits[path] or "train") == split] for split in catalog.SPLITS}
    return {split: paths for split, paths in shards.items() if paths}, not any(splits.values())


def _detect_layout(shards: Sequence[str], options: DataSettings) -> schema.Layout:
    keys = indexing.read_feature_keys(shards)

    def select_key(flag: str, default_keys: Sequence[str]) -> str:
        requested = getattr(options, flag)
        is_named = requested in keys or (requested and flag not in options.inherited)
        matches = [key for key in ([requested] if is_named else default_keys) if key in keys]
        if len(matches) != 1 and matches[:1] != [default_keys[0]]:
            available = format_truncated_list(keys, 30) or "no record"
            raise UserError(f"{shards[0]}: set --{flag} to one of the records' keys; it has {available}")
        return matches[0]

    return schema.Layout(
        image=select_key("image_key", _IMAGE_KEYS),
        label=select_key("label_key", _LABEL_KEYS),
        filename=next((key for key in _FILENAME_KEYS if key in keys), schema.Layout.filename),
        default_label=-1,
    )


def _read_class_names(directory: str, shards: dict[str, list[str]], layout: schema.Layout) -> list[str]:
    """Names the classes by labels.txt, else by the records' texts, else by their ids."""
    plain_names = metadata.read_plain_labels(directory)
    if not plain_names and (stored_names := metadata.read_labels(directory)):
        return stored_names
    indexes = [indexing.load_or_build_index(paths, layout) for paths in shards.values()]
    class_ids = {label for index in indexes for label in index.labels.tolist() if 0 <= label < metadata.MAX_CLASSES}
    texts = {label: text for index in indexes for label, text in index.class_texts.items()}
    if plain_names:
        # Slim's scripts reserve id 0 for a background class that labels.txt omits.
        starts_at_1 = 0 not in class_ids and (len(plain_names) in class_ids or texts.get(1) == plain_names[0])
        return ["background", *plain_names] if starts_at_1 else plain_names
    return [texts.get(class_id, str(class_id)) for class_id in range(max(class_ids, default=0) + 1)]
