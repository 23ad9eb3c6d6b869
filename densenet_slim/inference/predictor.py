"""One interface for running a checkpoint, imported weights, an ensemble or an export."""

import dataclasses
import functools
from typing import Any

import numpy as np

from densenet_slim.backends.cpu.inference import inference_compiler, inference_executor, inference_program
from densenet_slim.backends.cpu.inference.inference_executor import CpuExecutor
from densenet_slim.checkpoints import loading, topology
from densenet_slim.checkpoints.importers import resolver
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard
from densenet_slim.graph import folding, nodes
from densenet_slim.inference import ensemble, runtimes
from densenet_slim.inference.options import PredictOptions
from densenet_slim.inference.runtimes import BatchFunction
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms import array_resizing
from densenet_slim.utils import gpu, hardware
from densenet_slim.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A loaded model. Its functions are thread-safe, and take uint8 [N, height, width, channels] for any N."""

    card: ModelCard
    source: str
    compute_logits: BatchFunction
    checkpoint: LoadedCheckpoint | None = None  # None for an exported file or an ensemble
    compute_features: BatchFunction | None = None  # [N, height, width, channels]; None for an exported file
    members: tuple["Predictor", ...] = ()  # an ensemble's folds, by number
    resample: array_resizing.Resampler = array_resizing.resample_columns  # compiled where the CPU kernels are loaded
    classify_features: BatchFunction | None = None  # takes the result of `compute_features`, and returns the logits

    def compute_embeddings(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the classifier's input, float32 [N, channels]. Raises UserError for an export."""
        return self._get_feature_function()(pixels).mean((1, 2))

    def compute_outputs(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the logits and the last feature maps. Raises UserError for an export."""
        features = self._get_feature_function()(pixels)
        return self.classify_features(features) if self.classify_features else self.compute_logits(pixels), features

    def _get_feature_function(self) -> BatchFunction:
        if not self.compute_features:
            raise UserError(f"{self.source} is an export, which has no features; embed needs the checkpoint")
        return self.compute_features


def open_predictor(options: PredictOptions) -> Predictor:
    """Opens any --checkpoint_path: a checkpoint, weights, a cross-validation directory or an export.

    Raises:
        UserError: If the path cannot be read, or `options` conflict with it.
    """
    location = resolver.resolve_path(options.checkpoint_path)
    if location.is_export:
        exported = runtimes.load_export(location.path, location.kind)
        _check_export_options(location.path, exported.card, options)
        is_tensorflow = location.kind not in runtimes.RUNTIME_MODULES
        compute_logits = gpu.disable_tf32()(exported.compute_logits) if is_tensorflow else exported.compute_logits
        return Predictor(
            loading.apply_label_options(exported.card, location.path, options, True), location.path, compute_logits
        )
    if location.kind == "folds":
        folds = (dataclasses.replace(options, checkpoint_path=x) for x in resolver.list_fold_directories(location.path))
        return _create_ensemble(location.path, tuple(map(open_predictor, folds)))
    if _can_use_cpu_kernels(options.precision, options.backend):
        inference_compiler.prefetch_kernel(hardware.resolve_precision(options.precision, on_gpu=False))
    checkpoint = loading.load_checkpoint(location.path, options)
    return create_predictor(checkpoint, options.precision, options.backend, is_cached=True)


def _create_ensemble(path: str, members: tuple[Predictor, ...]) -> Predictor:
    card = ensemble.combine_cards(path, [member.card for member in members])
    feature_functions = [member.compute_features for member in members if member.compute_features]

    def compute_logits(pixels: np.ndarray) -> np.ndarray:
        return card.task.combine_logits([x.compute_logits(pixels) for x in members], [x.card.task for x in members])

    def compute_features(pixels: np.ndarray) -> np.ndarray:
        return np.concatenate([function(pixels) for function in feature_functions], -1)

    return Predictor(card, path, compute_logits, None, compute_features, members, members[0].resample)


def create_predictor(
    checkpoint: LoadedCheckpoint, precision: str = "float32", backend: str = "auto", is_cached: bool = False
) -> Predictor:
    """Runs `checkpoint` on `backend`: by default on a GPU if there is one, or else in the CPU kernels if they can.

    With `is_cached`, the CPU kernels' program is kept in the user's cache, for weights that later processes will load.

    Raises:
        UserError: If `backend` does not support the hardware, the network or `precision`.
    """
    on_gpu, is_densenet = _uses_gpu(backend), isinstance(checkpoint.card.spec, DenseNetSpec)
    precision = hardware.resolve_precision(precision, on_gpu)
    cpu_fields: dict[str, Any] = {}
    if _can_use_cpu_kernels(precision, backend) and topology.is_foldable(checkpoint.card.spec):
        network = (
            inference_program.load_program(checkpoint, precision) if is_cached else folding.fold_checkpoint(checkpoint)
        )
        executor = CpuExecutor(network, precision)
        functions: tuple[BatchFunction, BatchFunction] = executor.logits, executor.features
        cpu_fields["resample"] = functools.partial(inference_executor.resample_columns, precision)
        cpu_fields["classify_features"] = executor.classify_features
    elif backend == "cpu":
        raise UserError("--backend=cpu needs a DenseNet, and float32 with AVX2 or bfloat16 with AVX-512 BF16")
    elif backend == "cuda" and not (on_gpu and is_densenet):
        raise UserError("--backend=cuda needs an NVIDIA GPU and a DenseNet")
    else:
        from densenet_slim.inference import tensorflow_functions

        guard = runtimes.create_fork_guard(runtimes.TENSORFLOW)
        functions = tensorflow_functions.build_checkpoint_functions(checkpoint, precision, backend, on_gpu)
        functions = guard(functions[0]), guard(functions[1])
    shape = checkpoint.card.transform.input_shape
    compute_logits, compute_features = (_with_shape_check(shape, function) for function in functions)
    return Predictor(checkpoint.card, checkpoint.source, compute_logits, checkpoint, compute_features, **cpu_fields)


def _uses_gpu(backend: str) -> bool:
    return backend != "cpu" and gpu.has_gpu()


def _can_use_cpu_kernels(precision: str, backend: str) -> bool:
    """Returns whether a DenseNet would run in `CpuExecutor`."""
    is_on_cpu = backend in ("auto", "cpu") and not _uses_gpu(backend)
    return is_on_cpu and inference_compiler.supports_precision(hardware.resolve_precision(precision, on_gpu=False))


def _with_shape_check(shape: nodes.Shape, function: BatchFunction) -> BatchFunction:
    def run_checked(pixels: np.ndarray) -> np.ndarray:
        if tuple(pixels.shape[1:]) != shape:
            raise UserError(f"the model takes images of shape {shape}, not {tuple(pixels.shape[1:])}")
        return function(pixels) if len(pixels) else function(np.zeros((1, *shape), np.uint8))[:0]

    return run_checked


def _check_export_options(path: str, card: ModelCard, options: PredictOptions) -> None:
    """Raises UserError for an option that conflicts with what the export has fixed."""
    conflicts = {
        "--model_name": not loading.matches_model_name(card.spec, options.model_name),
        "--preprocessing_name": options.preprocessing_name not in (None, card.spec.name),
        "the image size": options.image_size not in (None, card.transform.size, card.transform.shape),
        "--use_grayscale": options.use_grayscale and card.transform.channels != 1,
        "--moving_average_decay": options.moving_average_decay is not None,
        "--backend": options.backend != "auto",
        "--precision": options.precision not in ("auto", "float32"),
    }
    if setting := next((name for name, conflict in conflicts.items() if conflict), None):
        raise UserError(f"{path} is an export, so {setting} cannot change it; omit it, or use the checkpoint")
