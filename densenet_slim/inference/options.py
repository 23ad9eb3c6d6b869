"""The options of `load_model` and classify. Imports no TensorFlow."""

import dataclasses
import os
from typing import Any

from densenet_slim.backends import BACKEND_NAMES
from densenet_slim.checkpoints.options import CHECKPOINT_HELP, LoadOptions
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.settings import COMMON, Path, Settings, define

HARDWARE = "Hardware"
PRECISIONS = ("float32", "bfloat16", "float16", "auto")
OUTPUT_FORMATS = ("text", "csv", "jsonl")
_SUFFIX_FORMATS = {".txt": "text", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def define_precision(default: str) -> Any:
    return define(
        default, "auto is the fastest that the hardware has.", choices=PRECISIONS, group=HARDWARE, effect="none"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComputeSettings(Settings):
    backend: str = define(
        "auto", "The kernels; auto suits the hardware.", choices=BACKEND_NAMES, group=HARDWARE, effect="none"
    )
    precision: str = define_precision("float32")


@dataclasses.dataclass(frozen=True)
class PredictOptions(ComputeSettings, LoadOptions):
    checkpoint_path: Path = define("", CHECKPOINT_HELP, group=COMMON)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifyOptions(PredictOptions):
    output_file: Path | None = define(
        None, "A .csv or .jsonl file for the predictions, in place of the terminal.", group=COMMON
    )
    output_format: str | None = define(None, "Overrides the file's suffix; also for stdout.", choices=OUTPUT_FORMATS)
    top_k: int | None = define(
        None, "Classes listed per image. Default: 5 as text, else 1 or all labels.", 1, group=COMMON
    )
    grad_cam_dir: Path | None = define(None, "A directory for Grad-CAM heat maps.", group=COMMON)
    grad_cam_class: str | None = define(None, "The class that the heat maps explain. Default: the predicted ones.")
    embeddings_file: Path | None = define(None, "A .npz file for the images' paths and pooled features.")
    batch_size: int = define(16, "Images per batch.", 1, group=HARDWARE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format not in OUTPUT_FORMATS:
            raise UserError(f"cannot infer a format from --output_file={self.output_file}; end it in .csv or .jsonl")
        if self.grad_cam_class is not None and not self.grad_cam_dir:
            raise UserError("--grad_cam_class needs --grad_cam_dir")
        if self.embeddings_file is not None:
            if not self.embeddings_file.endswith(".npz"):
                raise UserError(f"--embeddings_file={self.embeddings_file} must end in .npz")
            if self.output_file and os.path.realpath(self.output_file) == os.path.realpath(self.embeddings_file):
                raise UserError(f"--output_file and --embeddings_file are both {self.output_file}; choose two paths")

    @property
    def format(self) -> str | None:
        suffix = os.path.splitext(self.output_file)[1].lower() if self.output_file else ".txt"
        return self.output_format or _SUFFIX_FORMATS.get(suffix)
