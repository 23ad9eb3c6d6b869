"""Runs the CUDA backend's programs in Triton's interpreter, in a subprocess that never imports TensorFlow."""

import atexit
import dataclasses
import functools
import os
import pickle
import subprocess
import sys

import numpy as np

from densenet_slim.backends.cuda.kernels import import_kernel


def call_program(program, inputs, capability):
    """Replaces `custom_call.call_program`, in float32 or float16."""
    import tensorflow as tf

    def run_program(*arrays):
        process = _start_interpreter()
        pickle.dump((program, dict(zip(program.inputs, arrays, strict=True))), process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)

    dtypes, sizes = zip(*(program.buffers[name] for name in program.outputs), strict=True)
    results = tf.numpy_function(run_program, [inputs[name] for name in program.inputs], list(map(tf.as_dtype, dtypes)))
    return {name: tf.ensure_shape(x, [size]) for name, x, size in zip(program.outputs, results, sizes, strict=True)}


@functools.cache
def _start_interpreter():
    environment, root = os.environ | {"TRITON_INTERPRET": "1"}, __file__.rsplit("tests", 1)[0]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-m", __name__], env=environment, cwd=root, **pipes)
    atexit.register(process.kill)
    return process


def _interpret_program(program, inputs):
    """A buffer that no launch has written holds NaN, and so does the memory on both sides of every buffer."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def make_pointer(array):
        pointer_type = tl.pointer_type(getattr(tl, array.dtype.name))
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), pointer_type), pointer_type)

    margin = 4096
    memory = {
        name: np.full(size + 2 * margin, -1 if dtype == "int8" else np.nan, dtype)
        for name, (dtype, size) in program.buffers.items()
    }
    buffers = {name: array[margin:-margin] for name, array in memory.items()}
    for name, array in inputs.items():
        buffers[name][:] = array
    for launch in program.launches:
        kernel = import_kernel(launch.kernel.name)
        arrays = [np.array(launch.arguments, np.int32), *(buffers[name] for name in launch.buffers)]
        kernel[launch.grid](*map(make_pointer, arrays), **dict(launch.kernel.constants))
    for name, array in memory.items():
        assert array.dtype == np.int8 or np.isnan([array[:margin], array[-margin:]]).all(), f"a write outside {name}"
    return [buffers[name] for name in program.outputs]


if __name__ == "__main__":
    from triton.runtime.interpreter import interpreter_builder

    # Without its `debug` option, Triton computes each overflow check and then discards it.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    while sys.stdin.buffer.peek():
        pickle.dump(_interpret_program(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()
