"""Recognizes splits in the names of files, directories and arrays."""

import re

_VALIDATION_ALIASES = dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "validation")
SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test", **_VALIDATION_ALIASES}
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:(train[-_]?val)|{'|'.join(SPLIT_ALIASES)})(?![a-z])")
_SPLIT_DIRECTORY = re.compile(rf"({'|'.join(SPLIT_ALIASES)})(?:[-_ ]?(?:images|imgs|set|data))?")


def find_split(name: str) -> str | None:
    """Returns the split of the last word in `name` that names one, as in 'leaf_train00.tfrec', or None.

    'train_val' is a pool to hold validation data out of, so it is the train split.
    """
    matches = list(_SPLIT_WORD.finditer(name.lower()))
    return None if not matches else "train" if matches[-1][1] else SPLIT_ALIASES[matches[-1][0]]


def get_prefix(name: str) -> str:
    """Returns the lowercase text before the word that `find_split` selects, or '' if there is none."""
    matches = list(_SPLIT_WORD.finditer(name.lower()))
    return name.lower()[: matches[-1].start()] if matches else ""


def remove_split(name: str) -> str:
    """Returns `name` in lowercase without its split, such as 'x' for 'X_train'."""
    return _SPLIT_WORD.sub("", name.lower()).strip("_-/ ")


def parse_split_directory(name: str) -> str | None:
    """Returns the split of a directory such as 'val' or 'train_images', or None for any other name."""
    match = _SPLIT_DIRECTORY.fullmatch(name.lower())
    return SPLIT_ALIASES[match[1]] if match else None
