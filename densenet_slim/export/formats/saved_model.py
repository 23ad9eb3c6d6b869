"""A SavedModel, with signatures for pixels, for encoded images, and for its model card."""

import pathlib

import tensorflow as tf

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.export.formats import frozen_graph, image_decoding
from densenet_slim.graph import nodes
from densenet_slim.inference.runtimes import BYTES_SIGNATURE, CARD_KEY, PIXELS_SIGNATURE


def write_model(path: pathlib.Path, graph: nodes.Graph, card: ModelCard, batch_size: int | None) -> None:
    """Writes `graph` and its `card` to `path`. With `batch_size=None`, the batch size is dynamic."""

    @tf.function(input_signature=[tf.TensorSpec([batch_size, *graph[0].shape], name=nodes.INPUT)], autograph=False)
    def predict_pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        return frozen_graph.build_outputs(graph, card, pixels)

    def decode_image(encoded: tf.Tensor) -> tf.Tensor:
        return card.transform.resize_image(image_decoding.decode_upright_image(encoded, card.intensity_range))

    @tf.function(input_signature=[tf.TensorSpec([batch_size], tf.string, BYTES_SIGNATURE)], autograph=False)
    def predict_bytes(encoded: tf.Tensor) -> dict[str, tf.Tensor]:
        image = tf.TensorSpec(graph[0].shape, tf.uint8)
        pixels = tf.map_fn(decode_image, encoded, fn_output_signature=image)
        predictions = predict_pixels(tf.cast(pixels, tf.float32))
        return predictions | card.task.build_decisions(predictions[nodes.LOGITS])

    @tf.function(input_signature=[], autograph=False)
    def get_model_card() -> dict[str, tf.Tensor]:
        return {CARD_KEY: tf.constant(card.to_json())}

    signatures = {PIXELS_SIGNATURE: predict_pixels, BYTES_SIGNATURE: predict_bytes, CARD_KEY: get_model_card}
    tf.saved_model.save(tf.Module(), str(path), signatures)
