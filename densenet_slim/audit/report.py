"""Renders audit.html: one self-contained page of pictures to review, without scripts."""

import base64
import collections
import io
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from densenet_slim.audit.options import AuditedImage, AuditResult, DuplicateSet
from densenet_slim.data.dataset import Dataset
from densenet_slim.transforms.transform import decode_image
from densenet_slim.utils import templates

_PICTURE_SIZE = 192
_MAX_SET_PICTURES = 4
_MAX_SUGGESTION_ROWS = 8


def render_report(result: AuditResult, splits: Sequence[Dataset], max_findings: int, **context: Any) -> str:
    """Returns the page, with the first `max_findings` findings of each kind. `context` has the header's values."""
    sets = [(each, _select_set_images(each)) for each in result.duplicate_sets[:max_findings]]
    errors, outliers = result.label_errors[:max_findings], result.outliers[:max_findings]
    shown = [*(image for _, images in sets for image in images), *(each.image for each in errors)]
    suggestions = collections.Counter(
        (each.image.labels[0] if each.action == "replace" else None, each.action, each.class_name)
        for each in result.label_errors
    )
    environment = templates.create_template_environment(pathlib.Path(__file__).parent)
    return environment.get_template("audit.html").render(
        result=result,
        splits=splits,
        sets=sets,
        errors=errors,
        outliers=outliers,
        suggestions=[row for row in suggestions.most_common(_MAX_SUGGESTION_ROWS) if row[1] > 1],
        pictures=_encode_pictures(splits, [*shown, *(each.image for each in outliers)]),
        **context,
    )


def _select_set_images(duplicate_set: DuplicateSet) -> list[AuditedImage]:
    """Prefers one image of each split, and then of each label, so that a large set still shows why it matters."""
    images = duplicate_set.images[::-1]
    preferred = [
        *{image.split: image for image in images}.values(),
        *{image.labels: image for image in images}.values(),
    ]
    selected = list(dict.fromkeys([*preferred, *duplicate_set.images]))[:_MAX_SET_PICTURES]
    return sorted(selected, key=lambda image: image.index)


def _encode_pictures(splits: Sequence[Dataset], images: Iterable[AuditedImage]) -> dict[int, str]:
    """Returns a JPEG data URI for the index of each image. One full-size image is decoded at a time."""
    indices, start, pictures = np.unique([image.index for image in images]).astype(np.int64), 0, {}
    for split in splits:
        if len(selected := indices[(indices >= start) & (indices < start + split.num_samples)]):
            with split.report_corrupt_records():
                records = split.read_encoded(tf.data.Dataset.from_tensor_slices(selected - start))
                for index, encoded in zip(selected.tolist(), records, strict=True):
                    picture = Image.fromarray(decode_image(encoded).numpy())
                    picture.thumbnail((_PICTURE_SIZE, _PICTURE_SIZE))
                    picture.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
                    pictures[index] = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        start += split.num_samples
    return pictures
