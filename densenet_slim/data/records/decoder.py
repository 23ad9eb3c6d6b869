"""Parses records with TensorFlow ops."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from densenet_slim.data.records.index import Index
from densenet_slim.data.records.schema import FORMAT, HEIGHT, ITEMS, RAW_FORMATS, WIDTH, Layout
from densenet_slim.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Parses records. `decode` and `list_items` are those of slim's TFExampleDecoder."""

    layout: Layout
    index: Index = dataclasses.field(repr=False)

    def list_items(self) -> list[str]:
        return list(ITEMS)

    def decode(self, serialized: tf.Tensor, items: Sequence[str] | None = None) -> list[tf.Tensor]:
        """Returns one tensor per name in `items` (default: all) from a scalar record. Raises UserError for others."""
        readers = {"image": self._decode_image, "label": self._decode_label}
        if unknown := [item for item in items or () if item not in readers]:
            raise UserError(f"records have no item {unknown[0]!r}; they have {', '.join(readers)}")
        return [readers[item](tf.reshape(serialized, [])) for item in items or readers]

    def read_encoded(self, serialized: tf.Tensor) -> tf.Tensor:
        """Maps [N] serialized records to [N] encoded images. Raw pixels are encoded as PNG."""
        features = {self.layout.image: tf.io.FixedLenFeature([], tf.string)}
        if not self.index.has_raw:
            return tf.io.parse_example(serialized, features)[self.layout.image]
        features[FORMAT] = tf.io.FixedLenFeature([], tf.string, self.layout.default_format)
        features[HEIGHT] = tf.io.FixedLenFeature([], tf.int64, self.layout.raw_size[0])
        features[WIDTH] = tf.io.FixedLenFeature([], tf.int64, self.layout.raw_size[1])
        parsed = tf.io.parse_example(serialized, features)
        return tf.map_fn(self._encode_raw_image, parsed, fn_output_signature=tf.string)

    def _encode_raw_image(self, fields: dict[str, tf.Tensor]) -> tf.Tensor:
        data, shape = fields[self.layout.image], [fields[HEIGHT], fields[WIDTH], -1]
        return tf.cond(
            tf.reduce_any(tf.equal(fields[FORMAT], RAW_FORMATS)),
            lambda: tf.io.encode_png(tf.reshape(tf.io.decode_raw(data, tf.uint8), shape), compression=0),
            lambda: data,
        )

    def _decode_image(self, serialized: tf.Tensor) -> tf.Tensor:
        image = tf.io.decode_image(self.read_encoded(serialized[None])[0], self.index.channels, expand_animations=False)
        return tf.ensure_shape(image, [*(self.index.image_size or (None, None)), self.index.channels])

    def _decode_label(self, serialized: tf.Tensor) -> tf.Tensor:
        layout = self.layout
        dtype = "float32" if layout.label_dtype == "float32" else "int64"
        feature = tf.io.FixedLenFeature(
            layout.label_shape, dtype, np.full(layout.label_shape, layout.default_label, dtype)
        )
        return tf.io.parse_single_example(serialized, {layout.label: feature})[layout.label]
