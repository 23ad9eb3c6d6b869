"""Converts a public data set, class directories, a CSV or an .npz file to TFRecords in slim's layout.

  densenet-slim convert --dataset_name=cifar10 --dataset_dir=data/cifar10
  densenet-slim convert --source=photos --dataset_dir=data/photos
  densenet-slim convert --source=labels.csv --dataset_dir=data/scans

docs/data.md describes every source.
"""

from densenet_slim.data.settings import ConversionResult, ConvertOptions

Options = ConvertOptions


def run(options: Options) -> ConversionResult:
    """Converts images to TFRecords in `dataset_dir`, or writes `manifest_file`, and describes the result."""
    from densenet_slim.data.conversion.converter import convert_dataset

    return convert_dataset(options)


main = run
