"""Classifies image files, and the images in directories.

  classify_images.py --checkpoint_path=hf:timm/densenet121.tv_in1k photo.jpg
  classify_images.py --checkpoint_path=runs/scans --output_file=predictions.csv --grad_cam_dir=heat new_scans/

docs/classify.md describes the outputs.
"""

import dataclasses
from typing import TYPE_CHECKING

from densenet_slim.backends import BACKEND_NAMES
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.cli.settings import ModelSettings, Path, define
from densenet_slim.inference.options import OUTPUT_FORMATS, PRECISIONS, ClassifyOptions
from densenet_slim.transforms.image_size import ImageSize

if TYPE_CHECKING:
    from densenet_slim.inference.model import Model


@dataclasses.dataclass
class LoadFlags(ModelSettings):
    checkpoint_path: Path = define("", "A run (of folds too), a checkpoint, weights, hf:OWNER/NAME, or an export.")
    _: dataclasses.KW_ONLY
    image_size: ImageSize | None = define(None, "The input's side or HEIGHTxWIDTH, if not the model's own.")
    backend: str = define("auto", "The kernels to compute with; auto suits the hardware.", choices=BACKEND_NAMES)
    precision: str = define(ClassifyOptions.precision, "auto is the fastest that the hardware has.", choices=PRECISIONS)


@dataclasses.dataclass(kw_only=True)
class Flags(LoadFlags):
    batch_size: int = define(ClassifyOptions.batch_size, "Images per batch.")
    output_file: Path | None = define(None, "A .csv or .jsonl file for the predictions, in place of the terminal.")
    output_format: str | None = define(None, "Overrides the file's suffix; also for stdout.", choices=OUTPUT_FORMATS)
    top_k: int | None = define(None, "Classes listed per image: 5 as text, else 1, or all of a multi-label model's.")
    grad_cam_dir: Path | None = define(None, "A directory for Grad-CAM heat maps of the predictions.")
    embeddings_file: Path | None = define(None, "A .npz file for the images' paths and pooled features.")


def load(flags: LoadFlags) -> "Model":
    """Loads weights or an export, and returns a model with `predict`, `embed` and `class_names`."""
    from densenet_slim.inference.model import load_model

    return load_model(**vars(flags))


def main(flags: Flags, *paths: str) -> None:
    options = flags.build_options(ClassifyOptions, paths=paths, load=flags.build_options(LoadOptions))
    from densenet_slim.inference.classification import classify_images

    classify_images(options)
