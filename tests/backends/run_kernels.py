"""A library user's program: runs a training and an inference kernel twice each, from two threads at once.

It prints the smallest output of each run as JSON. Both kernels end in a ReLU, so that is 0.
"""

import concurrent.futures
import json

import tensorflow as tf

from densenet_slim.backends.cpu.inference.inference_executor import CpuExecutor
from densenet_slim.backends.cpu.training import batch_norm
from densenet_slim.backends.cpu.training.numba_op import OutputSpec, call_kernel
from densenet_slim.graph import folding
from tests.helpers.export import make_images, make_model


def run_training_kernel():
    @tf.function(autograph=False)
    def normalize(features):
        inputs = [features, tf.ones([8]), tf.zeros([8]), tf.ones([2, 8])]
        return call_kernel(batch_norm.apply_batch_norm_relu, inputs, [OutputSpec(features.shape)], 0.0)[0]

    return float(normalize(tf.zeros([1 << 14, 8])).numpy().min())  # enough rows for Numba's threads


def run_inference_kernel(graph, pixels):
    return float(CpuExecutor(graph, "float32").features(pixels).min())


if __name__ == "__main__":
    model = make_model()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run_training_kernel) for _ in range(2)]
        futures += [pool.submit(run_inference_kernel, folding.fold_checkpoint(model), make_images(model.card, 1))]
        futures += [pool.submit(run_inference_kernel, folding.fold_checkpoint(model), make_images(model.card, 1))]
    print(json.dumps([future.result() for future in futures]))
