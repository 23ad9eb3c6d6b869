"""The registry of named data sets: their classes and slim's file layout for them."""

import dataclasses
import importlib.util
import pathlib
from collections.abc import Callable, Sequence

from densenet_slim.utils.errors import UserError

GENERIC_DATASET_NAME = "folder"
TFDS_PREFIX = "tfds:"
SPLITS = ("train", "validation", "test", "extra")

_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100 = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale
willow_tree wolf woman worm
"""
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_FASHION = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_FLOWERS = "daisy dandelion roses sunflowers tulips"


def read_imagenet_list(filename: str) -> list[str]:
    """Returns the WordNet ids in a list file that TFDS ships, without importing TFDS."""
    package = importlib.util.find_spec("tensorflow_datasets")
    if package is None or package.origin is None:
        raise UserError("ImageNet's class list comes with tensorflow-datasets, which is not installed")
    return (pathlib.Path(package.origin).parent / "datasets" / "imagenet2012" / filename).read_text("ascii").split()


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """An entry of `datasets_map`: the constants of one of slim's data set modules, except the split sizes.

    Attributes:
        file_pattern: The names of the record files, with %s for the split and optionally * for the shard number.
        class_names: The name of each class id, or a function that returns them. A labels.txt overrides them.
        tfds_name: The TFDS data set that is downloaded when --source is absent.
        splits: The splits of the download.
        size: The height and width of raw records that store neither.
        flip: Whether a horizontal flip preserves the class.
        default_format: The format of records without `image/format`.
        default_label: The label of records without `image/class/label`.
    """

    file_pattern: str
    class_names: Sequence[str] | Callable[[], Sequence[str]]
    tfds_name: str = ""
    splits: tuple[str, ...] = ("train", "test")
    size: tuple[int, int] = (0, 0)
    flip: bool = True
    default_format: str = ""
    default_label: int = 0

    def get_class_names(self) -> list[str]:
        """Returns the name of each class id."""
        return list(self.class_names() if callable(self.class_names) else self.class_names)


def _list_imagenet_classes() -> list[str]:
    return ["background", *read_imagenet_list("labels.txt")]


KNOWN_DATASETS = {
    "cifar10": DatasetSpec("cifar10_%s.tfrecord", _CIFAR10.split(), "cifar10", size=(32, 32)),
    "cifar100": DatasetSpec("cifar100_%s.tfrecord", _CIFAR100.split(), "cifar100", size=(32, 32)),
    "fashion_mnist": DatasetSpec("fashion_mnist_%s.tfrecord", _FASHION.split(","), "fashion_mnist", size=(28, 28)),
    "flowers": DatasetSpec("flowers_%s_*.tfrecord", _FLOWERS.split(), "tf_flowers", ("train", "validation")),
    "imagenet": DatasetSpec("%s-*", _list_imagenet_classes, "imagenet2012", ("train", "validation"), default_label=-1),
    "mnist": DatasetSpec("mnist_%s.tfrecord", _DIGITS, "mnist", size=(28, 28), flip=False, default_format="raw"),
    "svhn": DatasetSpec("svhn_%s.tfrecord", _DIGITS, "svhn_cropped", ("train", "test", "extra"), (32, 32), flip=False),
}

PUBLIC_DATASET_NAMES = frozenset(KNOWN_DATASETS)  # Excludes the entries that users add.

# TFDS's data sets of digits and letters, whose classes a horizontal flip does not preserve.
_TFDS_CHARACTER_DATASETS = ("mnist", "mnist_corrupted", "emnist", "kmnist", "svhn_cropped", "cmaterdb", "omniglot")


def check_name(name: str) -> None:
    """Raises UserError unless `name` is 'folder', `tfds:NAME`, or the key of a valid entry of `datasets_map`."""
    if name in KNOWN_DATASETS:
        if not isinstance(KNOWN_DATASETS[name], DatasetSpec) or get_file_pattern(name).count("%s") != 1:
            raise UserError(f"datasets_map[{name!r}] must be a DatasetSpec whose file_pattern has one %s for the split")
    elif name != GENERIC_DATASET_NAME and not name.startswith(TFDS_PREFIX):
        raise UserError(f"unknown data set {name!r}; choose from {', '.join(KNOWN_DATASETS)}, folder and tfds:NAME")


def is_flip_invariant(name: str) -> bool:
    """Returns whether a horizontal flip preserves the class in the data set `name`."""
    if name.startswith(TFDS_PREFIX):
        return name.removeprefix(TFDS_PREFIX).replace(":", "/").split("/")[0] not in _TFDS_CHARACTER_DATASETS
    return name not in KNOWN_DATASETS or KNOWN_DATASETS[name].flip


def get_file_pattern(name: str) -> str:
    """Returns the pattern of record filenames for `name`, with %s for the split and * for the shard."""
    return KNOWN_DATASETS[name].file_pattern if name in KNOWN_DATASETS else "images_%s_*.tfrecord"
