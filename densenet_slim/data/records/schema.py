"""The feature keys of one image's tf.train.Example, and its serialization."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from densenet_slim.data.records import tfrecord

FORMAT, HEIGHT, WIDTH = "image/format", "image/height", "image/width"
MULTI_LABEL = "image/class/multi_label"
CLASS_TEXT, CONTENT_HASH, GROUP_HASH = "image/class/text", "image/content_hash", "image/group_hash"
PATIENT_ID = "patient_id"  # The group of a record that another program wrote.
RAW_FORMATS = (b"raw", b"RAW")
ITEMS = {"image": "A uint8 image, [height, width, channels].", "label": "The class id, or one 1, 0 or -1 per class."}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The feature keys of a record, and the defaults of missing features. The default keys are slim's."""

    image: str = "image/encoded"
    label: str = "image/class/label"
    filename: str = "image/filename"
    label_shape: tuple[int, ...] = ()  # (classes,) for multi-label data.
    default_label: int = 0
    default_format: str = ""
    raw_size: tuple[int, int] = (0, 0)  # Of raw records that store no height and width.


def serialize_example(
    image: bytes,
    shape: Sequence[int],
    label: np.ndarray,
    filename: str,
    class_names: Sequence[str],
    hashes: tuple[int, int],
) -> bytes:
    """Returns one record with slim's keys.

    `image` is a JPEG or PNG of `shape` (height, width, channels). `label` is a scalar class id, or [classes] of 1, 0
    and -1. An empty `filename` is omitted. `hashes` are the content hash and the group hash.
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
    if label.ndim:
        feature[MULTI_LABEL].int64_list.value.extend(label.tolist())
    else:
        feature[Layout.label].int64_list.value.append(int(label))
        feature[CLASS_TEXT].bytes_list.value.append(class_names[int(label)].encode(errors="replace"))
    return example.SerializeToString(deterministic=True)
