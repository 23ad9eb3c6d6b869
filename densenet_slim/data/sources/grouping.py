"""Derives the group of an image, such as its patient, from its path."""

import dataclasses
import functools
import os
import re

from densenet_slim.data.manifest import Source
from densenet_slim.data.options import SourceOptions
from densenet_slim.utils.errors import UserError

_PATIENT_DIRECTORY = re.compile(r"(patient|subject|participant|sub|case)[-_ ]?\d+|p\d{5,}", re.I)


def add_path_groups(source: Source, options: SourceOptions) -> Source:
    """Returns `source` with groups from --group_pattern or, if it has none, from patient directories.

    Raises UserError if the pattern is invalid or matches no path.
    """
    pattern = options.layout.group_pattern
    source = dataclasses.replace(source, group_namespace=options.csv.group_namespace)
    if options.version_1 or pattern == "none" or (options.csv.group_column == "none" and not pattern):
        return dataclasses.replace(source, uses_patient_ids=False)
    if pattern:
        return dataclasses.replace(source, groups=_match_pattern(source, pattern), group_origin="--group_pattern")
    if source.groups:
        return source
    prefix, class_names = os.path.join(source.root, ""), set(source.class_names)

    @functools.cache
    def find_patient(directory: str) -> str:
        names = filter(_PATIENT_DIRECTORY.fullmatch, (directory + os.sep).removeprefix(prefix).split(os.sep))
        return next((name.lower() for name in names if name not in class_names), "")

    groups = [find_patient(path.rpartition(os.sep)[0]) for path in source.names]
    return dataclasses.replace(source, groups=groups, group_origin="the patient directory") if any(groups) else source


def _match_pattern(source: Source, pattern: str) -> list[str]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--group_pattern={pattern!r} is not a regular expression: {error}") from None
    matches = (
        expression.search(source.get_relative_name(row).replace(os.sep, "/")) for row in range(len(source.names))
    )
    groups = ["/".join(filter(None, match.groups() or [match[0]])) if match else "" for match in matches]
    if not any(groups):
        raise UserError(f"--group_pattern={pattern!r} matches no path, such as {source.get_relative_name(0)!r}")
    return groups
