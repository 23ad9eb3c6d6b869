"""Runs an exported file on one image, on all cores, until it is killed. Each call counts as a step.

python -m benchmarks.export_loop FILE.onnx|FILE.tflite
"""

import functools
import itertools
import os
import sys
from collections.abc import Callable

import numpy as np


def _create_pixels(shape: list[int]) -> np.ndarray:
    return np.random.default_rng(0).uniform(0, 1, (1, *shape[1:])).astype(np.float32)


def _load_onnx(path: str, thread_count: int) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None, {"input": _create_pixels(session.get_inputs()[0].shape)})


def _load_tflite(path: str, thread_count: int) -> Callable[[], object]:
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(path, num_threads=thread_count).get_signature_runner()
    return functools.partial(run, input=_create_pixels(run.get_input_details()["input"]["shape"]))


def main(path: str) -> None:
    run = (_load_onnx if path.endswith(".onnx") else _load_tflite)(path, len(os.sched_getaffinity(0)))
    for call_count in itertools.count(1):
        run()
        if call_count % 5 == 0:  # each line wakes the parent process
            print(f"global step {call_count}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
