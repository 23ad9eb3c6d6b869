"""A public data set that TFDS downloads, read from TFDS's records."""

import numpy as np

from densenet_slim import tasks
from densenet_slim.data import catalog
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.records import tfds_store, tfrecord
from densenet_slim.utils import files

_HEADER_BYTES = 12  # A record's length and the checksum of that length.


def read_manifest(name: str) -> Manifest:
    """Prepares the registered data set `name` in TFDS's default directory, and returns its records."""
    spec = catalog.KNOWN_DATASETS[name]
    store = tfds_store.prepare_dataset(spec.tfds_name, tfds_store.get_default_data_dir())
    indexes = {split: store.get_index(split) for split in spec.splits if split in store.shards}
    shards = [store.shards[split][shard] for split, index in indexes.items() for shard in index.get_shard_indices()]
    offsets = np.concatenate([index.offsets for index in indexes.values()])
    labels = np.concatenate([index.labels for index in indexes.values()])
    class_names = spec.get_class_names()
    if set(store.task.class_names) == set(class_names):  # TFDS and slim order the flower classes differently.
        ids = {name: index for index, name in enumerate(class_names)}
        labels = np.array([ids[class_name] for class_name in store.task.class_names], np.int64)[labels]

    def read_row(row: int) -> bytes:
        with files.open_file(shards[row], "rb") as file:
            file.seek(int(offsets[row]))
            length = int.from_bytes(file.read(_HEADER_BYTES)[:8], "little")
            example = tfrecord.Example.FromString(file.read(length))
        return example.features.feature[store.layout.image].bytes_list.value[0]

    return Manifest(
        tasks.create_task(class_names),
        names=[path for index in indexes.values() for path in index.list_filenames()],
        labels=labels,
        splits=[split for split, index in indexes.items() for _ in index.labels],
        read_row=read_row,
        digest=files.compute_digest(index.content_digest for index in indexes.values()),
        messages=[f"TFDS keeps its own copy in {store.directory}, which the converted data does not need."],
    )
