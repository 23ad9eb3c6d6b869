"""Runs timm's float32 ONNX export in ONNX Runtime or OpenVINO, with timm's preprocessing in Pillow and NumPy.

It prints the five most probable classes of each photo under `path`. With `loop`, it instead runs the "network" on one
preprocessed image, or the whole prediction of one "file", until it is killed.
"""

import concurrent.futures
import gc
import itertools
import json
import os
import pathlib
import sys
import threading
from collections.abc import Callable
from typing import Any

gc.disable()  # shortens the imports

import numpy as np  # noqa: E402
from PIL import Image  # noqa: E402

_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)[..., None, None] * 255
Network = Callable[[np.ndarray], np.ndarray]


def load_onnx_runtime(path: pathlib.Path, stream_count: int, thread_count: int) -> Network:
    """The first call saves the graph as optimized for this processor, and later ones only load it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options, optimized_path = onnxruntime.SessionOptions(), path.with_suffix(".optimized.onnx")
    options.intra_op_num_threads, options.log_severity_level = thread_count // stream_count, 3
    if optimized_path.exists():
        path, options.graph_optimization_level = optimized_path, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    else:
        options.optimized_model_filepath = str(optimized_path)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda image: session.run(None, {"input": image})[0]


def load_openvino(path: pathlib.Path, stream_count: int, thread_count: int) -> Network:
    """The first call caches the compiled model."""
    sys.modules["openvino.tools"] = None  # type: ignore[assignment]  # the converter is slow to import, and sends telemetry
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "CACHE_DIR": str(path.parent / "openvino")}
    settings |= {"NUM_STREAMS": str(stream_count), "INFERENCE_NUM_THREADS": str(thread_count)}
    settings["PERFORMANCE_HINT"] = "THROUGHPUT" if stream_count > 1 else "LATENCY"
    model, thread_state = openvino.Core().compile_model(str(path), "CPU", settings), threading.local()

    def run_network(image: np.ndarray) -> np.ndarray:
        if not hasattr(thread_state, "request"):
            thread_state.request = model.create_infer_request()
        return thread_state.request.infer(image, share_inputs=True)[0]

    return run_network


def load_image(path: pathlib.Path, size: int) -> np.ndarray:
    """Returns float32 [1, 3, size, size]. Only the pixels of the central crop are resampled."""
    image = Image.open(path).convert("RGB")
    side = min(image.size) * size / int(size / 0.875)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))
    return ((np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) - _MEAN) / _STD)[None]


def main(settings: dict[str, Any]) -> None:
    root, size, core_count = pathlib.Path(settings["path"]), settings["size"], len(os.sched_getaffinity(0))
    paths = sorted(path for path in root.rglob("*") if path.is_file()) or [root]
    stream_count = core_count if len(paths) > 1 else 1  # one image for each core has the highest throughput
    load_network = {"ONNX Runtime": load_onnx_runtime, "OpenVINO": load_openvino}[settings["runtime"]]
    network = load_network(pathlib.Path(settings["model"]), stream_count, core_count)

    def classify_photo(path: pathlib.Path) -> str:
        logits = network(load_image(path, size))[0]
        probabilities = np.exp(logits - logits.max())
        probabilities /= probabilities.sum()
        return "\n".join([str(path), *(f"{probabilities[k]:8.2%}  {k}" for k in np.argsort(-logits)[:5])])

    if settings.get("loop"):
        image = load_image(root, size)
        for call_count in itertools.count(1):
            network(image) if settings["loop"] == "network" else classify_photo(root)
            if call_count % 5 == 0:  # each line wakes the parent process
                print(f"global step {call_count}", flush=True)
    with concurrent.futures.ThreadPoolExecutor(stream_count + settings["extra_thread_count"]) as pool:
        print(*pool.map(classify_photo, paths), sep="\n")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    gc.freeze()  # shortens the exit
