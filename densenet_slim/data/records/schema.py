"""The feature keys of one image's tf.train.Example, and its serialization."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from densenet_slim.data.records import tfrecord
from densenet_slim.tasks.base import Task

FORMAT, HEIGHT, WIDTH = "image/format", "image/height", "image/width"
CLASS_TEXT, CONTENT_HASH, GROUP_HASH = "image/class/text", "image/content_hash", "image/group_hash"
PATIENT_ID = "patient_id"  # The group of a record that another program wrote.
RAW_FORMATS = (b"raw", b"RAW")
ITEMS = {"image": "A uint8 image, [height, width, channels].", "label": "The class id, or one value per output."}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The feature keys of a record, and the defaults of missing features. The default keys are slim's."""

    image: str = "image/encoded"
    label: str = "image/class/label"
    filename: str = "image/filename"
    label_shape: tuple[int, ...] = ()  # () for a class id
    label_dtype: str = "int64"
    default_label: int = 0
    default_format: str = ""
    raw_size: tuple[int, int] = (0, 0)  # Of raw records that store no height and width.

    @classmethod
    def from_task(cls, task: Task) -> "Layout":
        return cls(label=task.label_key, label_shape=task.label_shape, label_dtype=np.dtype(task.label_dtype).name)

    def get_label_list(self, features: Any) -> Any:
        """Returns the repeated field of a tf.train.Example's `features` that holds the labels."""
        return getattr(features[self.label], "float_list" if self.label_dtype == "float32" else "int64_list").value


def serialize_example(
    image: bytes,
    shape: Sequence[int],
    label: np.ndarray,
    filename: str,
    task: Task,
    hashes: tuple[int, int],
) -> bytes:
    """Returns one record with slim's keys.

    `image` is a JPEG or PNG of `shape` (height, width, channels). `label` is one image's, of `task`. An
    empty `filename` is omitted. `hashes` are the content hash and the group hash.
    """
    example = tfrecord.Example()
    feature = example.features.feature
    feature[Layout.image].bytes_list.value.append(image)
    feature[FORMAT].bytes_list.value.append(b"png" if image.startswith(b"\x89PNG") else b"jpeg")
    for key, size in zip((HEIGHT, WIDTH, "image/channels"), shape, strict=True):
        feature[key].int64_list.value.append(size)
    for key, value in zip((CONTENT_HASH, GROUP_HASH), hashes, strict=True):
        feature[key].bytes_list.value.append(value.to_bytes(8, "little"))
    if filename:
        feature[Layout.filename].bytes_list.value.append(os.fsencode(filename))
    Layout.from_task(task).get_label_list(feature).extend(label.ravel().tolist())
    if not label.shape:  # slim's name of a class id
        feature[CLASS_TEXT].bytes_list.value.append(task.class_names[int(label)].encode(errors="replace"))
    return example.SerializeToString(deterministic=True)
