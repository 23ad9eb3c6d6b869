"""Trains in Keras 3 on a batch that is already in memory, and logs each step until it is killed."""

import json
import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from densenet_slim.nets.specs import DenseNetSpec, get_spec


def _apply_bn_relu_conv(x: Any, outputs: int, kernel: int) -> Any:
    return layers.Conv2D(outputs, kernel, padding="same", use_bias=False)(layers.ReLU()(layers.BatchNormalization()(x)))


def _build_small_densenet(spec: DenseNetSpec, size: int, classes: int) -> keras.Model:
    images = keras.Input((size, size, 3))
    x = layers.Conv2D(spec.stem_channels, 3, padding="same", use_bias=False)(images)
    for stage, count in enumerate(spec.blocks, 1):
        for _ in range(count):
            x = layers.Concatenate()(
                [
                    x,
                    _apply_bn_relu_conv(
                        _apply_bn_relu_conv(x, 4 * spec.growth, 1) if spec.bottleneck else x, spec.growth, 3
                    ),
                ]
            )
        if stage < len(spec.blocks):
            x = layers.AveragePooling2D(2)(_apply_bn_relu_conv(x, int(x.shape[-1] * spec.compression), 1))
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    return keras.Model(images, layers.Dense(classes, "softmax")(x))


def build_model(settings: dict[str, Any]) -> keras.Model:
    """Returns the compiled model."""
    keras.config.set_dtype_policy("mixed_bfloat16" if settings["bfloat16"] else "float32")
    spec, size, classes = get_spec(settings["model"]), settings["size"], settings["classes"]
    if spec.stem == "small":
        model = _build_small_densenet(spec, size, classes)
    else:
        build = getattr(keras.applications, spec.name.replace("densenet", "DenseNet"))
        model = build(weights=None, input_shape=(size, size, 3), classes=classes)
    optimizer = keras.optimizers.SGD(0.01, 0.9, nesterov=True)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=settings["xla"])
    return model


def main(settings: dict[str, Any]) -> None:
    model, size, batch, classes = build_model(settings), settings["size"], settings["batch"], settings["classes"]
    random = np.random.default_rng(0)
    data = random.standard_normal((batch, size, size, 3), np.float32), random.integers(classes, size=batch)
    logger = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda index, logs: print(f"global step {index + 1}", flush=True)
    )
    model.fit(tf.data.Dataset.from_tensors(data).repeat(1_000_000), shuffle=False, verbose=0, callbacks=[logger])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
