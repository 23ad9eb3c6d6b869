"""Prints, as JSON, each GPU backend's errors against plain TensorFlow on the CPU, for the network named."""

import dataclasses
import json
import sys

from densenet_slim.cli import startup

if __name__ == "__main__":
    startup.import_tensorflow()
    import tensorflow as tf

    from densenet_slim.backends.cuda.backend import CudaBackend
    from densenet_slim.backends.cuda.self_check import compute_errors, compute_results
    from densenet_slim.backends.xla import XlaBackend
    from densenet_slim.nets.backend import Backend
    from densenet_slim.nets.specs import get_spec
    from densenet_slim.utils import gpu

    spec, cuda = dataclasses.replace(get_spec(sys.argv[1]), blocks=(3, 2)), CudaBackend(gpu.get_compute_capability())
    with tf.device("CPU:0"):
        expected = compute_results(Backend(), spec, tf.float32, jit_compile=False)
    cases = {"tensorflow float32": Backend(), "xla float32": XlaBackend(), "xla bfloat16": XlaBackend()}
    cases |= {"cuda bfloat16": cuda, "cuda float16": cuda}
    with gpu.disable_tf32():
        results = {
            name: compute_results(each, spec, tf.as_dtype(name.split()[1]), each != Backend())
            for name, each in cases.items()
        }
    print(json.dumps({name: compute_errors(actual, expected) for name, actual in results.items()}))
