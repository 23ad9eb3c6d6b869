"""Classifies image files, and the images in directories.

  densenet-slim classify --checkpoint_path=hf:timm/densenet121.tv_in1k photo.jpg
  densenet-slim classify --checkpoint_path=runs/scans --output_file=predictions.csv --grad_cam_dir=heat new_scans/

docs/classify.md describes the outputs.
"""

from typing import TYPE_CHECKING

from densenet_slim.inference.options import ClassifyOptions, PredictOptions

if TYPE_CHECKING:
    from densenet_slim.inference.model import Model

Options = ClassifyOptions


def load(options: PredictOptions) -> "Model":
    """Loads weights, folds or an export, and returns a model with `predict`, `embed` and `class_names`."""
    from densenet_slim.inference import model, predictor

    return model.Model(predictor.open_predictor(options))


def main(options: Options, *paths: str) -> None:
    from densenet_slim.inference.classification import classify_images

    classify_images(options, paths)
