"""Converts a public data set, class directories, a CSV or an .npz file to TFRecords in slim's layout.

  download_and_convert_data.py --dataset_name=cifar10 --dataset_dir=data/cifar10
  download_and_convert_data.py --source=photos --dataset_dir=data/photos
  download_and_convert_data.py --source=labels.csv --dataset_dir=data/scans

docs/data.md describes every source.
"""

import dataclasses

from densenet_slim.cli.settings import Path, Settings, define
from densenet_slim.data.catalog import KNOWN_DATASETS
from densenet_slim.data.options import (
    DEFAULT_VALIDATION_FRACTION,
    LABEL_POLICIES,
    ConversionResult,
    ConvertOptions,
    CsvOptions,
    LayoutOptions,
    SourceOptions,
    parse_intensity_range,
)


@dataclasses.dataclass(kw_only=True)
class SourceFlags(Settings):
    """How to read class directories or a CSV. Every command that takes them as --dataset_dir has these flags."""

    image_dir: Path | None = define(None, "CSV: the directory that its images are below, if not its own.")
    path_column: str | None = define(None, "CSV: the column of image paths, if it has an unusual name.")
    label_columns: list[str] | None = define(None, "CSV: the column of classes, or several of 1, 0, -1 and blank.")
    split_column: str | None = define(None, "CSV: the column of split names or fold numbers, or 'none'.")
    group_column: str | None = define(None, "CSV: a column, such as a patient id, whose values never span splits.")
    group_namespace: str | None = define(None, "A name, such as a hospital's, that makes the group ids distinct.")
    label_separator: str | None = define(None, "CSV: what separates several labels in a cell; 'none' for one class.")
    blank_labels: str | None = define(None, "CSV label columns: a blank cell.", choices=LABEL_POLICIES)
    uncertain_labels: str | None = define(None, "CSV label columns: a -1.", choices=LABEL_POLICIES)
    label_mode: str | None = define(
        None, "Label columns: one class per image, or several. Default: single if one-hot.", choices=("single", "multi")
    )
    validation_fold: int | None = define(None, "CSV: the fold number that is the validation split.")
    split_lists: list[str] | None = define(None, "CSV: files of image names, as train=FILE,test=FILE; or 'none'.")
    group_pattern: str | None = define(None, "A regular expression that finds the group in an image's path, or 'none'.")
    masks: str | None = define(None, "Class directories: images named like masks.", choices=("exclude", "include"))
    image_key: str | None = define(None, "Records or an .npz file: the key of the images, if it is unusual.")
    label_key: str | None = define(None, "Records or an .npz file: the key of the labels, if it is unusual.")
    intensity_window: list[str] | None = define(
        None, "Images of over 8 bits: LOW,HIGH, the values that become 0 and 255, or per_image. Default: the data's."
    )

    def build_source_options(self) -> SourceOptions:
        """Returns the `options` argument of `factory.get_dataset`."""
        window = parse_intensity_range(self.intensity_window)
        return SourceOptions(self.build_options(CsvOptions), window, layout=self.build_options(LayoutOptions))


@dataclasses.dataclass(kw_only=True)
class Flags(SourceFlags):
    dataset_name: str | None = define(None, f"{', '.join(KNOWN_DATASETS)}, tfds:NAME, or folder (with --source).")
    dataset_dir: Path | None = define(None, "The output directory.")
    source: Path | None = define(None, "A directory of images, a CSV, an .npz file, or a public set's local copy.")
    validation_fraction: float | None = define(
        None, f"Of train, held out if there is no validation split: {DEFAULT_VALIDATION_FRACTION} unless given."
    )
    seed: int = define(ConvertOptions.seed, "Decides the validation split and the order of the records.")


def run(flags: Flags) -> ConversionResult:
    """Converts images to TFRecords in `dataset_dir`, and returns a description of the data set."""
    from densenet_slim.data.conversion.converter import convert_dataset

    source = flags.build_source_options()
    values = {"csv": source.csv, "intensity_range": source.intensity_range, "layout": source.layout}
    return convert_dataset(flags.build_options(ConvertOptions, **values))


main = run
