"""A GraphDef with its weights as constants."""

import pathlib

import tensorflow as tf

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.graph import nodes, tf_executor
from densenet_slim.inference import runtimes


def build_outputs(graph: nodes.Graph, card: ModelCard, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns the named logits and calibrated predictions, each [N, classes], for float32 `pixels`."""
    logits = tf_executor.compute_logits(graph, pixels)
    activation = {"softmax": tf.nn.softmax, "sigmoid": tf.sigmoid, None: tf.identity}[card.task.activation]
    scale, shift = card.task.output_affine
    scaled_logits = logits * scale if (scale != 1).any() else logits
    scaled_logits = scaled_logits + shift if shift.any() else scaled_logits
    return {nodes.LOGITS: logits, nodes.PREDICTIONS: activation(scaled_logits, name=nodes.PREDICTIONS)}


def write_model(path: pathlib.Path, graph: nodes.Graph, card: ModelCard, batch_size: int | None) -> None:
    """Writes `graph` and its `card` to `path`. With `batch_size=None`, the batch size is dynamic."""
    with tf.Graph().as_default() as tf_graph:
        tf.constant(card.to_json(), name=runtimes.CARD_KEY)
        build_outputs(graph, card, tf.compat.v1.placeholder(tf.float32, [batch_size, *graph[0].shape], nodes.INPUT))
    path.write_bytes(build_portable_graph_def(tf_graph).SerializeToString())


def build_portable_graph_def(graph: tf.Graph) -> tf.compat.v1.GraphDef:
    """Returns `graph` without the attributes that have their default value, some of which TensorFlow 1.15 rejects."""
    complete = graph.as_graph_def()
    stripped = tf.compat.v1.train.export_meta_graph(
        graph=graph, graph_def=complete, collection_list=[], strip_default_attrs=True
    ).graph_def
    for node, original in zip(stripped.node, complete.node, strict=True):
        if "data_format" in original.attr:  # OpenCV infers each tensor's layout from it
            node.attr["data_format"].CopyFrom(original.attr["data_format"])
    return stripped
