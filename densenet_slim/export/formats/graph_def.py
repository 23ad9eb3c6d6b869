"""Slim's own export: a GraphDef with variables, which `freeze_graph` later fills from a checkpoint."""

import dataclasses
import pathlib

import tensorflow as tf

from densenet_slim.checkpoints import loading
from densenet_slim.data import factory
from densenet_slim.export.formats import frozen_graph
from densenet_slim.export.options import ExportOptions
from densenet_slim.graph import nodes
from densenet_slim.nets import nets_factory
from densenet_slim.nets.nets_factory import TRACE_LOCK
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import to_shape


def write_graph_def(path: pathlib.Path, options: ExportOptions) -> str:
    """Writes the network without weights to `path`, and returns a description of its input and outputs."""
    spec = loading.resolve_spec(options.model_name or "densenet121")
    size = spec.default_image_size if options.image_size is None else options.image_size
    loading.check_image_size(spec, size)
    name = options.dataset_name or (None if options.dataset_dir else "imagenet")
    num_classes = len(factory.get_class_names(dataclasses.replace(options, dataset_name=name))) - options.labels_offset
    if num_classes < 1:
        raise UserError(f"--labels_offset={options.labels_offset} leaves no class")
    shape = [options.batch_size, *to_shape(size), 1 if options.use_grayscale else 3]
    with TRACE_LOCK, tf.Graph().as_default() as graph:
        tf.compat.v1.get_variable_scope().set_use_resource(False)  # freeze_graph fails on resource variables
        images = tf.compat.v1.placeholder(tf.float32, shape, nodes.INPUT)
        logits, end_points = nets_factory.get_network_fn(spec, num_classes, is_training=options.is_training)(images)
        predictions = end_points["Predictions"] if "Predictions" in end_points else tf.nn.softmax(logits)
    tf.io.write_graph(
        frozen_graph.build_portable_graph_def(graph), str(path.parent), path.name, as_text=options.write_text_graphdef
    )
    return (
        f"input:   {nodes.INPUT}, float32 {shape}, already normalized\n"
        f"outputs: {logits.op.name}, {predictions.op.name}; {num_classes} classes"
    )
