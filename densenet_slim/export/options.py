"""The options of export. Imports no TensorFlow."""

import dataclasses
import os

from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data.options import SourceOptions
from densenet_slim.inference.options import check_minimums
from densenet_slim.utils.errors import UserError

FORMATS = ("frozen", "saved_model", "tflite", "onnx")
_SUFFIXES = {".pb": "frozen", ".tflite": "tflite", ".onnx": "onnx"}


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    """The flags of export_inference_graph.py."""

    output_file: str
    checkpoint_path: str | None = None  # None: slim's graph without weights
    format: str | None = None  # None: by the output's suffix, else frozen
    load: LoadOptions = LoadOptions()
    batch_size: int | None = None  # None: dynamic
    dataset_name: str | None = None
    dataset_dir: str | None = None
    labels_offset: int = 0
    is_training: bool = False
    write_text_graphdef: bool = False
    int8: bool = False
    calibration_images: int | None = None  # None: depends on the image size
    check_images: int = 500
    min_agreement: float = 0.95
    source: SourceOptions = SourceOptions()

    def __post_init__(self) -> None:
        if not self.output_file:
            raise UserError("--output_file is required")
        if "://" in os.fspath(self.output_file):
            raise UserError(f"--output_file must be a local path; export there, then copy to {self.output_file}")
        if self.resolved_format not in FORMATS:
            raise UserError(f"unknown format {self.format!r}; choose from {', '.join(FORMATS)}")
        if self._suffix_format not in (None, self.resolved_format):
            raise UserError(f"{self.output_file} is named like a {self._suffix_format} file, not a {self.format} one")
        check_minimums(self, batch_size=1, calibration_images=1, check_images=1)
        if not 0 <= self.min_agreement <= 1:
            raise UserError(f"--min_agreement must be from 0 to 1, not {self.min_agreement}")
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
        if self.int8 and self.resolved_format not in ("tflite", "onnx"):
            raise UserError("--int8 needs --format=tflite or --format=onnx")
        if self.int8 and not (self.dataset_dir or self.dataset_name):
            raise UserError("--int8 needs --dataset_dir, for images to calibrate and check on")

    def _check_without_weights(self) -> None:
        given = {
            f"the {self.resolved_format} format": self.format or self.resolved_format != "frozen",
            "--int8": self.int8,
            "--preprocessing_name": self.load.preprocessing_name,
            "--moving_average_decay": self.load.moving_average_decay,
        }
        if setting := next((name for name, value in given.items() if value), None):
            raise UserError(f"{setting} needs --checkpoint_path")

    @property
    def _suffix_format(self) -> str | None:
        return _SUFFIXES.get(os.path.splitext(self.output_file)[1].lower())

    @property
    def resolved_format(self) -> str:
        return self.format or self._suffix_format or "frozen"
