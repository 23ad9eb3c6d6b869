"""Class names: ImageNet's, and the mapping from a data set's labels to a model's outputs."""

import collections
import difflib
import functools
import pathlib
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from densenet_slim.tasks.label_parsing import sort_names
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list, print_message

if TYPE_CHECKING:
    from densenet_slim.checkpoints.model_card import ModelCard
    from densenet_slim.data.dataset import Dataset

BACKGROUND = "background"
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SLIM_DIGITS = (*_DIGITS[:6], "size", *_DIGITS[7:])


@functools.cache
def _load_imagenet_classes() -> dict[str, str]:
    lines = pathlib.Path(__file__).with_name("imagenet_classes.txt").read_text("utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines)


def get_default_class_names(count: int) -> tuple[str, ...]:
    """Returns names for `count` unnamed outputs: ImageNet's for 1000 or 1001, else the indices as text."""
    if count in (1000, 1001):
        return (BACKGROUND,) * (count - 1000) + tuple(_load_imagenet_classes().values())
    return tuple(map(str, range(count)))


def _expand_wordnet_ids(names: Sequence[str]) -> list[str]:
    """Replaces WordNet ids by their ImageNet names, with distinct names for the two `crane` classes."""
    imagenet = _load_imagenet_classes()
    if list(names[-len(imagenet) :]) == list(imagenet.values()):
        names = [*names[: -len(imagenet)], *imagenet]
    words = imagenet | {"n02012849": "crane bird", "n03126707": "crane machine"}
    return [words.get(name, name) for name in names]


def _normalize_spelling(name: str) -> str:
    """Removes differences in case, Unicode form and word separators. Signs and digit separators stay."""
    name = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
    return re.sub(r"(?<=[^\W\d])[ -](?=[^\W\d])", "", name)


def _make_comparison_keys(*lists: Sequence[str]) -> list[list[str]]:
    """Returns each list with spelling normalized, unless that would merge two classes."""
    exact = [_expand_wordnet_ids(names) for names in lists]
    folded = [[_normalize_spelling(word) for word in words] for words in exact]
    return folded if [len(set(keys)) for keys in folded] == [len(set(keys)) for keys in exact] else exact


def _is_same_order(model_keys: list[str], data_keys: list[str]) -> bool:
    """Whether the lists name the same classes in the same order.

    Similar names can denote different classes, so they are accepted only in two published lists: ImageNet's, of which
    several wordings exist, and slim's MNIST labels.
    """
    if model_keys == data_keys or {tuple(model_keys), tuple(data_keys)} == {_DIGITS, _SLIM_DIGITS}:
        return True
    imagenet_keys = _make_comparison_keys(get_default_class_names(1000))[0]
    if len(model_keys) != len(data_keys) or imagenet_keys not in (model_keys[-1000:], data_keys[-1000:]):
        return False
    mismatches = [pair for pair in zip(model_keys, data_keys, strict=True) if pair[0] != pair[1]]
    is_reordered = {pair[0] for pair in mismatches} & {pair[1] for pair in mismatches}
    if len(mismatches) > len(model_keys) // 10 or is_reordered:
        return False
    return all(difflib.SequenceMatcher(None, *pair).ratio() > 0.5 for pair in mismatches)


def map_class_ids(model_names: Sequence[str], data_names: Sequence[str], labels_offset: int = 0) -> np.ndarray:
    """Returns, for each of `data_names`, the index of its output in `model_names`, or -1 if it has none.

    Classes match by name. They match by index, less `labels_offset`, if the model's are unnamed or differ only in
    spelling.
    """
    model_keys, data_keys = _make_comparison_keys(model_names, data_names)
    ids = np.arange(len(data_keys))
    unnamed = tuple(model_names) == tuple(map(str, range(len(model_keys))))
    for offset in (labels_offset, 1) if data_keys[0] == BACKGROUND else (labels_offset,):
        match_by_index = unnamed and len(model_keys) + offset == len(data_keys) and set(data_keys) - set(model_keys)
        if match_by_index or _is_same_order(model_keys, data_keys[offset:]):
            return np.maximum(ids - offset, -1)
    counts = collections.Counter(model_keys)
    output_ids = {key: index for index, key in enumerate(model_keys) if counts[key] == 1}
    return np.array([output_ids.get(key, -1) for key in data_keys])


def align_labels(card: "ModelCard", dataset: "Dataset", labels_offset: int = 0) -> np.ndarray:
    """Returns `dataset.labels` for the outputs of the model `card`.

    Raises:
        UserError: If the tasks differ, a label in use has no output, or the order of unnamed outputs is ambiguous.
    """
    model_names, data_names = card.class_names, dataset.class_names
    if card.task.label_key != dataset.task.label_key:
        raise UserError(f"the model is {card.task.title}, and the data is {dataset.task.title}")
    if not card.has_class_names and sorted(data_names) != sort_names(data_names):
        raise UserError(
            "the model's outputs have no names, and the classes are numbers, which Keras and torchvision order as text "
            "(0, 1, 10, 11, 2) if they are directories; pass --class_names_file, with the outputs' names in order"
        )
    output_ids = map_class_ids(model_names, data_names, labels_offset)
    if len(model_names) == len(data_names) == 1:  # such as the target of `age` and of --label_pattern
        output_ids[:] = 0 if not card.has_class_names or "label" in (*model_names, *data_names) else output_ids
    used_labels = dataset.task.list_used_classes(dataset.labels)
    if unknown := [repr(data_names[label]) for label in used_labels if output_ids[label] < 0]:
        known_names = format_truncated_list(list(map(repr, model_names)), 3)
        raise UserError(
            f"the classes disagree: the model has {len(model_names)} ({known_names}), --dataset_dir has "
            f"{dataset.num_classes}, and the model has no output for {format_truncated_list(unknown, 3)}"
        )
    model_keys, data_keys = _make_comparison_keys(model_names, data_names)
    if renamed := [label for label in used_labels if model_keys[output_ids[label]] != data_keys[label]]:
        pairs = [f"{data_names[label]!r} as {model_names[output_ids[label]]!r}" for label in renamed]
        print_message(f"Matching differently named classes by index: {format_truncated_list(pairs, 3)}")
    return dataset.task.map_labels(dataset.labels, output_ids, len(model_names))
