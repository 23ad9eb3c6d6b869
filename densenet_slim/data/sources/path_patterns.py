"""Derives an image's group or label from its path."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence

from densenet_slim.data.manifest import Manifest
from densenet_slim.utils.errors import InapplicableSettingError, UserError

_PATIENT_DIRECTORY = re.compile(r"(patient|subject|participant|sub|case)[-_ ]?\d+|p\d{5,}", re.I)


def match_paths(flag: str, pattern: str, paths: Sequence[str], root: str = "") -> list[str]:
    """Returns the capture groups, or else the whole match, of `pattern` in each path below `root`; '' without a match.

    Raises:
        UserError: If `pattern`, the value of --`flag`, is invalid or matches no path.
    """
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--{flag}={pattern!r} is not a regular expression: {error}") from None
    names = [path.removeprefix(os.path.join(root, "")).replace(os.sep, "/") for path in paths]
    values = [
        "/".join(filter(None, match.groups() or [match[0]])) if match else "" for match in map(expression.search, names)
    ]
    if not any(values):
        raise InapplicableSettingError(flag, f"--{flag}={pattern!r} matches no path, such as {names[0]!r}")
    return values


def add_path_groups(manifest: Manifest) -> Manifest:
    """Returns `manifest` with groups from --group_pattern or, if it has none, from patient directories."""
    if not manifest.settings.detects_groups or manifest.groups:
        return manifest
    if pattern := manifest.settings.group_pattern:
        groups = match_paths("group_pattern", pattern, manifest.names, manifest.root)
        return dataclasses.replace(manifest, groups=groups, group_origin="--group_pattern")
    prefix, class_names = os.path.join(manifest.root, ""), set(manifest.task.class_names)

    @functools.cache
    def find_patient(directory: str) -> str:
        names = filter(_PATIENT_DIRECTORY.fullmatch, (directory + os.sep).removeprefix(prefix).split(os.sep))
        return next((name.lower() for name in names if name not in class_names), "")

    groups = [find_patient(path.rpartition(os.sep)[0]) for path in manifest.names]
    return (
        dataclasses.replace(manifest, groups=groups, group_origin="the patient directory") if any(groups) else manifest
    )
