"""Loads each export format in its own runtime."""

import contextlib
import dataclasses
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from densenet_slim.checkpoints.importers.resolver import CARD_KEY
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.graph.nodes import INPUT, LOGITS, PIXELS, PREDICTIONS
from densenet_slim.utils import files, hardware
from densenet_slim.utils.errors import UserError

PIXELS_SIGNATURE, BYTES_SIGNATURE = "serving_default", "image_bytes"  # a SavedModel's signatures
_EXTRAS = {"onnx": "onnx", "onnxruntime": "onnx", "ai_edge_litert": "tflite"}
RUNTIME_MODULES = {"onnx": "onnxruntime", "tflite": "ai_edge_litert.interpreter"}
_CHUNK_PIXELS = 1 << 16  # these runtimes are fastest on batches that stay in the cache
_TELEMETRY_OPT_OUT = "ORT_DISABLE_TELEMETRY"
_ENVIRONMENT_LOCK = threading.RLock()
TENSORFLOW = "TensorFlow"

BatchFunction = Callable[[np.ndarray], np.ndarray]
Outputs = tuple[np.ndarray, np.ndarray]  # logits and predictions
_Loaded = tuple[ModelCard, int | None, Callable[[np.ndarray], Outputs]]  # fields of `ExportedModel`


@dataclasses.dataclass(frozen=True)
class ExportedModel:
    """An export, loaded in the runtime named `runtime`."""

    card: ModelCard
    runtime: str
    batch_size: int | None  # None if dynamic
    run_batch: Callable[[np.ndarray], Outputs]  # takes one float32 batch of a size that the file accepts

    def compute_logits(self, pixels: np.ndarray) -> np.ndarray:
        """Maps pixels [N, height, width, channels] to logits [N, classes] for any N, padding to a fixed batch size."""

        def run_chunk(chunk: np.ndarray) -> np.ndarray:
            batch = np.resize(np.asarray(chunk, np.float32), (self.batch_size or len(chunk) or 1, *chunk.shape[1:]))
            return self.run_batch(batch)[0][: len(chunk)]

        return map_chunks(run_chunk, pixels, self.batch_size or _CHUNK_PIXELS // self.card.transform.pixel_count)


def map_chunks(function: BatchFunction, pixels: np.ndarray, chunk_size: int) -> np.ndarray:
    """Applies `function` to `chunk_size` images at a time, but at least one, and concatenates the results."""
    size = max(chunk_size, 1)
    return np.concatenate([function(pixels[start : start + size]) for start in range(0, len(pixels) or 1, size)])


@functools.cache
def _get_tensorflow_process_id() -> int:
    """Returns the id of the first process that called it, since a forked child inherits the result."""
    return os.getpid()


def create_fork_guard(runtime: str) -> Callable[[Callable[[np.ndarray], Any]], Callable[[np.ndarray], Any]]:
    """Returns a decorator for the functions of a model that is about to be loaded in `runtime`.

    A forked child lacks its parent's threads, for which the runtime would wait forever. The decorated functions raise
    UserError instead. So does this function for TensorFlow, whose threads are shared by all models.
    """
    process_id, advice = os.getpid(), "start the process with multiprocessing's spawn method"
    if runtime == TENSORFLOW:
        process_id, advice = _get_tensorflow_process_id(), f"load no model before the fork, or {advice}"
    else:
        advice = f"load the model after the fork, or {advice}"

    def check_process() -> None:
        if os.getpid() != process_id:
            raise UserError(f"{runtime} was started before this process was forked, and cannot run in it; {advice}")

    def guard_function(function: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
        def run_checked(pixels: np.ndarray) -> Any:
            check_process()
            return function(pixels)

        return run_checked

    check_process()
    return guard_function


def import_extra(name: str) -> ModuleType:
    """Imports the module `name` of an optional package. If it is missing, UserError names the extra to install."""
    package = name.partition(".")[0]
    try:
        with _disable_onnx_runtime_telemetry():
            return importlib.import_module(name)
    except ImportError:
        extra = _EXTRAS[package]
        raise UserError(f"the {extra} format needs {package}: pip install 'densenet-slim[{extra}]'") from None


@contextlib.contextmanager
def _disable_onnx_runtime_telemetry() -> Iterator[None]:
    """Sets the opt-out that ONNX Runtime reads on import, unless the caller has set it, and then removes it."""
    with _ENVIRONMENT_LOCK, contextlib.ExitStack() as cleanup:
        if _TELEMETRY_OPT_OUT not in os.environ:
            os.environ[_TELEMETRY_OPT_OUT] = "1"
            cleanup.callback(os.environ.pop, _TELEMETRY_OPT_OUT)
        yield


def load_export(path: str, format: str) -> ExportedModel:
    """Opens the export at `path` in the runtime of `format`. Raises UserError if it is corrupt or has no model card."""
    loaders = {"frozen": _load_frozen, "saved_model": _load_saved_model, "tflite": _load_tflite, "onnx": _load_onnx}
    guard = create_fork_guard(runtime := {"tflite": "LiteRT", "onnx": "ONNX Runtime"}.get(format, TENSORFLOW))
    card, batch_size, run_batch = loaders[format](files.make_absolute(path))
    return ExportedModel(card, runtime, batch_size, guard(run_batch))


def _parse_card(text: str | bytes | None, path: str) -> ModelCard:
    if not text:
        raise UserError(f"{path} has no model card; make it with export_inference_graph.py --checkpoint_path=...")
    return ModelCard.from_json(text, path)


@contextlib.contextmanager
def _convert_load_errors(path: str, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        raise UserError(f"{path} is corrupt ({str(error).strip().partition(chr(10))[0][:200]})") from None


def _load_frozen(path: str) -> _Loaded:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    with _convert_load_errors(path, DecodeError, ValueError, tf.errors.OpError):
        graph_def = tf.compat.v1.GraphDef.FromString(files.read_bytes(path))
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
    text = next((node.attr["value"].tensor.string_val[0] for node in graph_def.node if node.name == CARD_KEY), None)
    card, session = _parse_card(text, path), tf.compat.v1.Session(graph=graph)
    run_batch = session.make_callable((f"{LOGITS}:0", f"{PREDICTIONS}:0"), [f"{INPUT}:0"])
    return card, graph.get_tensor_by_name(f"{INPUT}:0").shape[0], run_batch


def _load_saved_model(path: str) -> _Loaded:
    import tensorflow as tf

    with _convert_load_errors(path, OSError, RuntimeError, ValueError, tf.errors.OpError):
        model = tf.saved_model.load(path)
    card = _parse_card(model.signatures[CARD_KEY]()[CARD_KEY].numpy() if CARD_KEY in model.signatures else None, path)

    def run_batch(pixels: np.ndarray) -> Outputs:
        outputs = model.signatures[PIXELS_SIGNATURE](tf.constant(pixels))
        return outputs[LOGITS].numpy(), outputs[PREDICTIONS].numpy()

    return card, model.signatures[PIXELS_SIGNATURE].inputs[0].shape[0], run_batch


def _load_tflite(path: str) -> _Loaded:
    litert, schema = import_extra(RUNTIME_MODULES["tflite"]), import_extra("ai_edge_litert.schema_py_generated")
    content = files.read_bytes(path)
    with _convert_load_errors(path, ValueError):
        interpreter = litert.Interpreter(model_content=content, num_threads=hardware.get_cpu_count())
    model = schema.Model.GetRootAs(content)
    entries = {model.Metadata(i).Name(): model.Metadata(i).Buffer() for i in range(model.MetadataLength())}
    text = model.Buffers(entries[CARD_KEY.encode()]).DataAsNumpy().tobytes() if CARD_KEY.encode() in entries else None
    card = _parse_card(text, path)
    runner, lock = interpreter.get_signature_runner(), threading.Lock()

    def run_batch(pixels: np.ndarray) -> Outputs:
        with lock:
            outputs = runner(**{INPUT: pixels})
        return outputs[LOGITS], outputs[PREDICTIONS]

    batch_size = int(runner.get_input_details()[INPUT]["shape_signature"][0])
    return card, batch_size if batch_size > 0 else None, run_batch


def create_onnx_session(model: str | bytes) -> Any:
    """Returns ONNX Runtime's session for a path or a serialized model."""
    onnxruntime = import_extra(RUNTIME_MODULES["onnx"])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = hardware.get_cpu_count()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores for decoding
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])


def _load_onnx(path: str) -> _Loaded:
    import_extra(RUNTIME_MODULES["onnx"])
    with _convert_load_errors(path, Exception):  # its error classes share no other base
        session = create_onnx_session(path)
    card = _parse_card(session.get_modelmeta().custom_metadata_map.get(CARD_KEY), path)
    if session.get_inputs()[0].name != INPUT:  # a serving file, whose resizing the caller has already applied
        onnx = import_extra("onnx")
        extractor = onnx.utils.Extractor(onnx.load_from_string(files.read_bytes(path)))
        session = create_onnx_session(extractor.extract_model([PIXELS], [LOGITS, PREDICTIONS]).SerializeToString())
    name, size = session.get_inputs()[0].name, session.get_inputs()[0].shape[0]
    return card, size if isinstance(size, int) else None, lambda x: session.run([LOGITS, PREDICTIONS], {name: x})
