"""A small slim network that is not a DenseNet. Importing this module adds it to the registry."""

import tensorflow as tf
import tf_slim as slim

from nets import layers, nets_factory

NAME = "convnet"


def convnet(images, num_classes=10, is_training=False, scope="ConvNet"):
    end_points = {}
    with (
        tf.compat.v1.variable_scope(scope),
        slim.arg_scope([layers.batch_norm, slim.dropout], is_training=is_training),
    ):
        net = slim.max_pool2d(slim.conv2d(images, 8, [3, 3], scope="conv1"), 2)
        net = slim.separable_conv2d(net, 16, [3, 3], scope="conv2")
        net = end_points["PreLogits"] = slim.dropout(tf.reduce_mean(net, [1, 2]), 0.9)
        logits = end_points["Logits"] = slim.fully_connected(net, num_classes, activation_fn=None, scope="fc3")
    return logits, end_points


def convnet_arg_scope(weight_decay=0.0):
    with (
        slim.arg_scope([slim.conv2d, slim.fully_connected], weights_regularizer=slim.l2_regularizer(weight_decay)),
        slim.arg_scope([slim.conv2d, slim.separable_conv2d], normalizer_fn=layers.batch_norm) as scope,
    ):
        return scope


convnet.default_image_size = 16
nets_factory.networks_map[NAME] = convnet
nets_factory.arg_scopes_map[NAME] = convnet_arg_scope
