"""Exports a model for deployment, and verifies the export against the checkpoint in its own runtime.

  densenet-slim export --checkpoint_path=runs/pets --output_file=model.onnx --serving
  densenet-slim export --checkpoint_path=runs/pets --output_file=model.pb
  densenet-slim export --checkpoint_path=runs/pets --output_file=model.tflite --int8 --dataset_dir=pets

Without --checkpoint_path, it writes slim's GraphDef without weights. docs/export.md describes every format.
"""

from typing import TYPE_CHECKING

from densenet_slim.cli import early_checks
from densenet_slim.data import store_factory
from densenet_slim.export.options import ExportOptions

if TYPE_CHECKING:
    from densenet_slim.export.exporter import ExportResult

Options = ExportOptions


def run(options: Options) -> "ExportResult":
    """Writes a model to `output_file`, verifies it against the checkpoint, and returns a description of the export."""
    from densenet_slim.export.exporter import export_model

    return export_model(options)


def main(options: Options) -> None:
    early_checks.check_model(options.checkpoint_path, options)
    if options.int8 or (
        (options.dataset_name or options.dataset_dir) and not store_factory.has_only_catalog_entry(options)
    ):
        store_factory.check_location(options, allow_empty=not options.int8)
    print(run(options).summary)
