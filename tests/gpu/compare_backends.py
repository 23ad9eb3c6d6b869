"""Prints, as JSON, each GPU backend's errors against plain TensorFlow on the CPU, for the network named."""

import dataclasses
import json
import sys

from densenet_slim.cli import startup

if __name__ == "__main__":
    startup.import_tensorflow()
    import tensorflow as tf

    from densenet_slim.backends.cuda.backend import CudaBackend
    from densenet_slim.backends.cuda.trial import Pass, Trial, build_pass, compute_errors
    from densenet_slim.backends.xla import XlaBackend
    from densenet_slim.nets.backend import Backend
    from densenet_slim.nets.specs import get_spec
    from densenet_slim.utils import gpu

    spec, cuda = dataclasses.replace(get_spec(sys.argv[1]), blocks=(3, 2)), CudaBackend(gpu.get_compute_capability())
    case = Pass((16, 44, 44, 3), is_training=True)
    trial = Trial(spec, "float32", (case,), (), cuda, None)
    with tf.device("CPU:0"):
        expected = build_pass(trial, case, Backend(), "float32", jit_compile=False)()
    backends = {"tensorflow float32": Backend(), "xla float32": XlaBackend(), "xla bfloat16": XlaBackend()}
    backends |= {"cuda bfloat16": cuda, "cuda float16": cuda}
    with gpu.disable_tf32():
        results = {
            name: build_pass(trial, case, each, name.split()[1], jit_compile=each != Backend())()
            for name, each in backends.items()
        }
    print(json.dumps({name: compute_errors(actual, expected) for name, actual in results.items()}))
