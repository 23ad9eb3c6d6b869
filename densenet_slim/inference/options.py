"""The options of classify, and checks shared with eval and export. Imports no TensorFlow."""

import dataclasses
import os
from collections.abc import Sequence

from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.utils.errors import UserError

PRECISIONS = ("float32", "bfloat16", "float16", "auto")
OUTPUT_FORMATS = ("text", "csv", "jsonl")
_SUFFIX_FORMATS = {".txt": "text", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@dataclasses.dataclass(frozen=True)
class ClassifyOptions:
    """The flags and arguments of classify_images.py."""

    checkpoint_path: str
    paths: Sequence[str]
    output_file: str | None = None
    output_format: str | None = None
    top_k: int | None = None
    grad_cam_dir: str | None = None
    batch_size: int = 16
    precision: str = "float32"
    load: LoadOptions = LoadOptions()
    embeddings_file: str | None = None

    def __post_init__(self) -> None:
        check_checkpoint_path(self.checkpoint_path)
        check_minimums(self, batch_size=1, top_k=1)
        if not self.paths:
            raise UserError("name the image files or directories to classify, after the flags")
        if self.format not in OUTPUT_FORMATS:
            raise UserError(f"cannot infer a format from --output_file={self.output_file}; end it in .csv or .jsonl")
        if self.embeddings_file is not None:
            if not self.embeddings_file.endswith(".npz"):
                raise UserError(f"--embeddings_file={self.embeddings_file} must end in .npz")
            if self.output_file and os.path.realpath(self.output_file) == os.path.realpath(self.embeddings_file):
                raise UserError(f"--output_file and --embeddings_file are both {self.output_file}; choose two paths")

    @property
    def format(self) -> str | None:
        suffix = os.path.splitext(self.output_file)[1].lower() if self.output_file else ".txt"
        return self.output_format or _SUFFIX_FORMATS.get(suffix)


def check_checkpoint_path(path: str) -> None:
    """Raises UserError if `path` is empty."""
    if not path:
        raise UserError("--checkpoint_path is required: a training directory, a checkpoint, weights or an export")


def check_minimums(options: object, **minimums: int) -> None:
    """Raises UserError if a field of `options` is neither None nor at least its value in `minimums`."""
    for name, minimum in minimums.items():
        if (value := getattr(options, name)) is not None and not value >= minimum:
            raise UserError(f"--{name} must be at least {minimum}, not {value}")
