"""The settings that decide how files become examples, and the converter's options. It does not import TensorFlow."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, Final, Literal, Self, TypeAlias

from densenet_slim.data.catalog import KNOWN_DATASETS
from densenet_slim.tasks import TaskSettings
from densenet_slim.tasks.label_parsing import LABEL_POLICIES
from densenet_slim.utils import files
from densenet_slim.utils.errors import InapplicableSettingError, UserError
from densenet_slim.utils.settings import COMMON, Path, define

DEFAULT_VALIDATION_FRACTION = 0.1
PER_IMAGE: Final = "per_image"
HELD_OUT: Final = "carved"  # the stored origin of the two splits that the converter makes from one pool
GROUP_SETTINGS = ("group_column", "group_pattern", "group_namespace")
# The kinds of source to which a setting applies, as they complete '--flag applies only to'.
TABLE, DIRECTORIES, RECORDS, ARRAYS = (
    "a table",
    "class directories",
    "records of an unregistered data set",
    "an .npz file",
)

# The sample values of high-bit-depth images that map to 0 and 255. None infers them from the whole data set.
IntensitySetting: TypeAlias = tuple[float, float] | Literal["per_image"] | None
SplitOrigin: TypeAlias = Literal["user", "official", "carved"]

_define = functools.partial(define, None, group="Reading images and labels", effect="resolved", sources=(TABLE,))
_define_for_files = functools.partial(_define, sources=(TABLE, DIRECTORIES))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(TaskSettings):
    """A setting that is None is detected. dataset.json and the model card store this value.

    Attributes:
        inherited: The settings that come from a model card. A source to which one does not apply is read without it.
    """

    image_dir: Path | None = _define("The directory that a table's images are below, if not its own.")
    path_column: str | None = _define("The column of image paths.")
    label_columns: list[str] | None = _define("The column of classes, or one column for each label or target.")
    label_pattern: str | None = _define_for_files("A regular expression that finds the label in an image's path.")
    label_separator: str | None = _define("What separates several labels in a cell; 'none' for one class.")
    blank_labels: str | None = _define("The meaning of a blank in a label's column.", choices=tuple(LABEL_POLICIES))
    uncertain_labels: str | None = _define("The meaning of -1 in a label's column.", choices=tuple(LABEL_POLICIES))
    split_column: str | None = _define("The column of split names or fold numbers, or 'none'.")
    validation_fold: int | None = _define("The fold number that is the validation split.")
    split_lists: list[str] | None = _define_for_files("Lists of images, as train=FILE,test=FILE; 'none' ignores all.")
    group_column: str | None = _define("A column, such as a patient id, whose values never span splits; or 'none'.")
    group_pattern: str | None = _define_for_files("A regular expression that finds the group in a path, or 'none'.")
    group_namespace: str | None = _define_for_files("A name, such as a hospital's, that makes the group ids distinct.")
    masks: str | None = _define("Images named like masks.", choices=("exclude", "include"), sources=(DIRECTORIES,))
    image_key: str | None = _define("The key of the images in records or an .npz file.", sources=(RECORDS, ARRAYS))
    label_key: str | None = _define("The key of the labels in records or an .npz file.", sources=(RECORDS, ARRAYS))
    intensity_window: list[str] | None = _define(
        "For images of over 8 bits: LOW,HIGH, the values that become 0 and 255, or per_image.", sources=()
    )
    inherited: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.intensity_range
        if {self.group_column, self.group_pattern}.isdisjoint((None, "none")):
            raise UserError("--group_column and --group_pattern each define the groups; pass one of them")

    @property
    def data_settings(self) -> "DataSettings":
        """These settings without those of a subclass."""
        return self.extract(DataSettings, inherited=self.inherited)

    @property
    def intensity_range(self) -> IntensitySetting:
        if not self.intensity_window or self.intensity_window == [PER_IMAGE]:
            return PER_IMAGE if self.intensity_window else None
        try:
            low, high = map(float, self.intensity_window)
        except ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            text = ",".join(map(str, self.intensity_window))
            raise UserError(f"--intensity_window={text} must be LOW,HIGH with LOW below HIGH, or {PER_IMAGE}")
        return low, high

    @property
    def detects_groups(self) -> bool:
        """Whether patient directories and DICOM PatientIDs are groups."""
        return self.group_pattern != "none" and (self.group_column != "none" or bool(self.group_pattern))

    def encode(self) -> dict[str, Any]:
        """Returns the data settings that are not None, with absolute paths."""
        values = self.data_settings.get_changed_values()
        if self.image_dir:
            values["image_dir"] = files.make_absolute(self.image_dir)
        if self.split_lists:
            entries = (entry.partition("=") for entry in self.split_lists)
            values["split_lists"] = [name + sign + (path and files.make_absolute(path)) for name, sign, path in entries]
        return values

    def encode_for_model(self, is_grouped: bool) -> dict[str, Any]:
        """Returns `ModelCard.data_settings`: those that hold for other data too, and that the card lacks elsewhere."""
        stored = self.remove_paths().remove(["label_mode", "intensity_window"]).encode()
        return ({"group_column": None} if is_grouped else {}) | stored

    def inherit(self, stored: Mapping[str, Any]) -> Self:
        """Adds the `stored` settings that are not given. Alternatives, such as two ways to group, count as one."""
        given = set(self.data_settings.get_changed_values())
        alternatives = GROUP_SETTINGS[:2], ("label_columns", "label_pattern"), ("split_column", "validation_fold")
        given.update(*(names for names in alternatives if given.intersection(names)))
        values = {name: value for name, value in stored.items() if name not in given}
        return dataclasses.replace(self, inherited=self.inherited | values.keys(), **values)

    def remove(self, names: Collection[str]) -> Self:
        return dataclasses.replace(self, inherited=self.inherited.difference(names), **dict.fromkeys(names))

    def remove_paths(self) -> Self:
        return self.remove(["image_dir"] if self.split_lists == ["none"] else ["image_dir", "split_lists"])

    def restrict(self, source: str | None, allowed: Collection[str] = ()) -> Self:
        """Removes the inherited settings that apply neither to that kind of `source` nor are `allowed`.

        Raises:
            InapplicableSettingError: If such a setting was given. 'none' and 'mask' change nothing, and are accepted.
        """
        scopes = {field.name: field.metadata.get("sources") for field in DataSettings.list_fields()}
        names = [name for name, scope in scopes.items() if scope and source not in scope and name not in allowed]
        for name in names:
            if name not in self.inherited and getattr(self, name) not in (None, "none", ["none"], "mask"):
                raise InapplicableSettingError(name, f"--{name} applies only to {' or '.join(scopes[name] or ())}")
        return self.remove([name for name in names if name in self.inherited and getattr(self, name) != "none"])


def format_intensity_range(setting: IntensitySetting) -> str:
    """Returns the value of --intensity_window that selects `setting`."""
    return ",".join(repr(value).removesuffix(".0") for value in setting) if isinstance(setting, tuple) else PER_IMAGE


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetOptions(DataSettings):
    """The options of every command that reads a data set."""

    dataset_dir: Path | None = _define(
        "Records, class directories, a CSV or an .npz file.", group=COMMON, sources=(), slim=True
    )
    dataset_name: str | None = _define("For records that slim wrote, and for tfds:NAME.", sources=(), slim=True)
    labels_offset: int = define(
        0, "Subtracted from the labels and the number of classes.", 0, effect="resolved", slim=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertOptions(DataSettings):
    source: Path | None = define(
        None, "A directory of images, a CSV, an .npz file, or a public set's local copy.", group=COMMON
    )
    dataset_dir: Path | None = define(None, "The output directory.", group=COMMON)
    dataset_name: str | None = define(
        None, f"A public data set: {', '.join(KNOWN_DATASETS)}, or tfds:NAME.", group=COMMON
    )
    manifest_file: Path | None = define(
        None, "Write this CSV of paths, labels, splits and groups, and no records.", group=COMMON
    )
    validation_fraction: float | None = define(
        None, f"Of train, held out if there is no validation split. Default: {DEFAULT_VALIDATION_FRACTION}.", 0, 0.99
    )
    seed: int = define(0, "Decides the validation split and the order of the records.", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.dataset_dir) == bool(self.manifest_file):
            raise UserError("pass either --dataset_dir, the output directory, or --manifest_file")
        if not self.dataset_name and not self.source:
            raise UserError("pass --source for your own images, or --dataset_name for a public data set")


@dataclasses.dataclass(frozen=True)
class ConversionResult:
    """The result of `convert_dataset`.

    Attributes:
        dataset_dir: The absolute path of the data set, or of --manifest_file.
        split_counts: The number of images in each split.
        class_names: The name of each class id.
        skipped_files: One line per unreadable image, with its path and the reason, as in skipped.txt.
        duplicates: One line per image whose pixels also occur in another split, as in duplicates.txt.
    """

    dataset_dir: str
    split_counts: dict[str, int]
    class_names: list[str]
    skipped_files: list[str]
    duplicates: list[str]
