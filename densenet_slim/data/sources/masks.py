"""Recognizes segmentation masks and other annotation images that are stored beside the examples."""

import collections
import functools
import os
import re
from collections.abc import Sequence

IMAGE_DIRECTORY = re.compile(r"images?|imgs?|jpegimages", re.I)
_MASK_WORDS = r"masks?|segmentations?|annotations?|ground[-_ ]?truths?|gt|superpixels"
_MASK_DIRECTORY = re.compile(rf"(.*[-_ ])?({_MASK_WORDS}|labels)", re.I)
_MASK_FILENAME = re.compile(rf"(.+)[-_ .](?:{_MASK_WORDS}|seg)(?:[-_]\d+)?\.\w+", re.I | re.S)
_MASK_SUFFIX = re.compile(r"(?:mask|seg|annot|truth|gt|superpixel)[^/]*\Z")  # A faster, necessary condition.


def find_masks(paths: Sequence[str], root: str) -> tuple[set[str], dict[str, list[str]]]:
    """Finds the masks among the image `paths` below `root`.

    Returns:
        The paths that are masks: those in a directory such as masks/ beside images/, and those named like
        x_mask.png beside x.png. Second, the paths in each other directory that is named like masks/.
    """
    directories = {path.rpartition(os.sep)[0] for path in paths}
    image_parents = {parent for path in directories for parent in _list_matches(path, root, IMAGE_DIRECTORY).values()}
    mask_directories = {
        path: matches for path in directories if (matches := _list_matches(path, root, _MASK_DIRECTORY))
    }
    masks: set[str] = set()
    uncertain = collections.defaultdict(list)
    for path in paths if mask_directories else ():
        if matches := mask_directories.get(path.rpartition(os.sep)[0], {}):
            if image_parents.intersection(matches.values()):
                masks.add(path)
            else:
                uncertain[max(matches)].append(path)

    @functools.cache
    def get_stems() -> set[str]:
        return {os.path.splitext(path)[0] for path in paths}

    for path in paths:
        if _MASK_SUFFIX.search(path[-24:].lower()) and (match := _MASK_FILENAME.fullmatch(path)):
            masks.update([path] if match[1] in get_stems() else [])
    return masks, dict(uncertain)


def _list_matches(directory: str, root: str, pattern: re.Pattern[str]) -> dict[str, str]:
    """Maps `directory` and each of its ancestors below `root` whose name matches `pattern` to its parent."""
    matches = {}
    while len(directory) > len(root):
        parent, name = os.path.split(directory)
        if pattern.fullmatch(name):
            matches[directory] = parent
        directory = parent
    return matches
