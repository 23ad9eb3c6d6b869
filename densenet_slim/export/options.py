"""The options of export. Imports no TensorFlow."""

import dataclasses
import functools
import os

from densenet_slim.checkpoints.importers import resolver
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.settings import COMMON, LEGACY, Path, define, define_unsupported

FORMATS = (*resolver.EXPORT_FORMATS, "safetensors")
_SUFFIXES = {".pb": "frozen", ".tflite": "tflite", ".onnx": "onnx", ".safetensors": "safetensors"}
_FOREIGN_SUFFIXES = """.h5 .hdf5 .keras .pt .pth .bin .ckpt .pkl .npz .mlmodel .mlpackage .engine .trt
.plan .xml .gguf .pte .ort .lite .json .zip .tar .gz"""
_define_int8 = functools.partial(define, group="int8")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions(LoadOptions, DatasetOptions):
    """The data set has the images to calibrate and verify on. Without weights, it sets the number of classes."""

    checkpoint_path: Path | None = define(
        None, "A training or cross-validation directory, a checkpoint, weights or hf:OWNER/NAME.", group=COMMON
    )
    output_file: Path = define("", "The file to write; a directory for saved_model.", group=COMMON)
    format: str | None = define(None, "Default: by the suffix, else frozen.", choices=FORMATS, group=COMMON)
    serving: bool = define(
        False, "An onnx file that takes one decoded image of any size, and also returns its label.", group=COMMON
    )
    batch_size: int | None = define(None, "Fixes the batch size, which is otherwise dynamic.", 1)

    int8: bool = _define_int8(False, "Quantize a tflite or onnx export, calibrated on --dataset_dir.")
    calibration_images: int | None = _define_int8(None, "Training images to calibrate on. Default: 16 to 512.", 1)
    check_images: int = _define_int8(500, "Other images to measure the loss on.", 1)
    min_agreement: float = _define_int8(0.95, "The fraction of decisions that must not change.", 0, 1)

    is_training: bool = define(False, "Without weights: the graph in training mode.", group=LEGACY)
    write_text_graphdef: bool = define(False, "Without weights: text, not binary.", group=LEGACY)
    quantize: bool = define_unsupported(False, "use --int8, with --checkpoint_path and --dataset_dir")
    is_video_model: bool = define_unsupported(False, "DenseNet takes single images; pass frames as a batch")
    num_frames: int = define_unsupported(0, "DenseNet takes single images; pass frames as a batch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output_file:
            raise UserError("--output_file is required")
        if "://" in os.fspath(self.output_file):
            raise UserError(f"--output_file must be a local path; export there, then copy to {self.output_file}")
        if (suffix := os.path.splitext(self.output_file)[1].lower()) in _FOREIGN_SUFFIXES.split():
            raise UserError(f"export does not write {suffix} files; end --output_file in {', '.join(_SUFFIXES)}")
        if self._suffix_format not in (None, self.resolved_format):
            raise UserError(f"{self.output_file} is named like a {self._suffix_format} file, not a {self.format} one")
        if (
            self.resolved_format == "safetensors"
            and os.path.basename(self.output_file) != resolver.SAFETENSORS_FILENAME
        ):
            raise UserError(f"timm loads a directory; pass --output_file=DIRECTORY/{resolver.SAFETENSORS_FILENAME}")
        if self.checkpoint_path == "":
            raise UserError("--checkpoint_path is empty; omit it for a graph without weights")
        if self.checkpoint_path:
            self._check_with_weights()
        else:
            self._check_without_weights()

    def _check_with_weights(self) -> None:
        for name in ("is_training", "write_text_graphdef"):
            if getattr(self, name):
                raise UserError(f"--{name} applies to the graph without weights; omit it or --checkpoint_path")
        if self.serving and (self.resolved_format != "onnx" or self.batch_size not in (None, 1)):
            raise UserError("--serving needs an --output_file that ends in .onnx, and no --batch_size")
        if self.int8 and self.resolved_format not in ("tflite", "onnx"):
            raise UserError("--int8 needs --format=tflite or --format=onnx")
        if self.int8 and not (self.dataset_dir or self.dataset_name):
            raise UserError("--int8 needs --dataset_dir, for images to calibrate and check on")

    def _check_without_weights(self) -> None:
        given = {
            f"the {self.resolved_format} format": self.format or self.resolved_format != "frozen",
            "--int8": self.int8,
            "--serving": self.serving,
            "--preprocessing_name": self.preprocessing_name,
            "--moving_average_decay": self.moving_average_decay,
        }
        if setting := next((name for name, value in given.items() if value), None):
            raise UserError(f"{setting} needs --checkpoint_path")

    @property
    def _suffix_format(self) -> str | None:
        return _SUFFIXES.get(os.path.splitext(self.output_file)[1].lower())

    @property
    def resolved_format(self) -> str:
        return self.format or self._suffix_format or "frozen"
