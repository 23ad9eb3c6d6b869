"""Exports a model for deployment, and verifies the export against the checkpoint in its own runtime.

  export_inference_graph.py --checkpoint_path=runs/cifar10 --output_file=model.pb
  export_inference_graph.py --checkpoint_path=runs/cifar10 --output_file=model.onnx
  export_inference_graph.py --checkpoint_path=runs/cifar10 --output_file=model.tflite --int8 --dataset_dir=data/cifar10

Without --checkpoint_path, it writes slim's GraphDef without weights. docs/export.md describes every format.
"""

import dataclasses
from typing import TYPE_CHECKING

from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.cli.convert import SourceFlags
from densenet_slim.cli.settings import ModelSettings, Path, define, define_unsupported
from densenet_slim.export.options import FORMATS, ExportOptions
from densenet_slim.transforms.image_size import ImageSize

if TYPE_CHECKING:
    from densenet_slim.export.exporter import ExportResult


@dataclasses.dataclass(kw_only=True)
class Flags(ModelSettings, SourceFlags):
    checkpoint_path: Path | None = define(None, "A prefix, a training directory, a weights file or hf:OWNER/NAME.")
    output_file: Path = define("", "The file to write; a directory for saved_model.")
    format: str | None = define(None, "Unless given: tflite or onnx for those suffixes, else frozen.", choices=FORMATS)
    image_size: ImageSize | None = define(None, "The input's side or HEIGHTxWIDTH, if not the model's own.")
    batch_size: int | None = define(None, "Fixes the batch size, which is otherwise dynamic.")

    int8: bool = define(False, "Quantize a tflite or onnx export, calibrated on --dataset_dir.")
    calibration_images: int | None = define(None, "int8: training images to calibrate on; 16 to 512 by their size.")
    check_images: int = define(ExportOptions.check_images, "int8: other images to measure its loss on.")
    min_agreement: float = define(ExportOptions.min_agreement, "int8: the fraction of decisions that must not change.")

    dataset_dir: Path | None = define(None, "Images to calibrate and verify on. Without weights: sets the class count.")
    dataset_name: str | None = define(None, "Needed for plain slim records. Without weights or directory: imagenet.")
    labels_offset: int = define(0, "Subtracted from the data set's class count.")
    is_training: bool = define(False, "Without weights: the graph in training mode.")
    write_text_graphdef: bool = define(False, "Without weights: text, not binary.")

    quantize: bool = define_unsupported(False, "use --int8, with --checkpoint_path and --dataset_dir")
    is_video_model: bool = define_unsupported(False, "DenseNet takes single images; pass frames as a batch")
    num_frames: int = define_unsupported(0, "DenseNet takes single images; pass frames as a batch")


def run(flags: Flags) -> "ExportResult":
    """Writes a model to `output_file`, verifies it against the checkpoint, and returns a description of the export."""
    options = _build_options(flags)
    from densenet_slim.export.exporter import export_model

    return export_model(options)


def main(flags: Flags) -> None:
    _check_inputs(_build_options(flags))
    print(run(flags).summary)


def _build_options(flags: Flags) -> ExportOptions:
    load = flags.build_options(LoadOptions, backend="auto")
    return flags.build_options(ExportOptions, load=load, source=flags.build_source_options())


def _check_inputs(options: ExportOptions) -> None:
    """Raises the exporter's errors for a mistyped path or name, without importing TensorFlow."""
    from densenet_slim.cli import early_checks
    from densenet_slim.data import store_factory

    if options.checkpoint_path:
        early_checks.check_weights(options.checkpoint_path, options.load)
    else:
        early_checks.check_names(options.load)
    name, directory = options.dataset_name, options.dataset_dir
    if options.int8 or ((name or directory) and not store_factory.has_only_catalog_entry(name, directory)):
        store_factory.check_location(name, directory, options.source, allow_empty=not options.int8)
