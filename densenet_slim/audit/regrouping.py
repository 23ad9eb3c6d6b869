"""Builds the manifest in which near-duplicates share a group and a split."""

import collections
import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from densenet_slim.audit.options import AuditResult
from densenet_slim.data.dataset import Dataset
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.sources import source_factory
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError


def read_source_manifest(splits: Sequence[Dataset]) -> Manifest:
    """Lists the source of `splits` again, since records hold only hashes of groups. Raises UserError if it cannot."""
    if not (path := splits[0].source_path) or not os.path.exists(path):
        raise UserError("the records' source is unknown or missing; pass it as --dataset_dir")
    manifest = source_factory.read_user_manifest(path, splits[0].settings)
    names = set(map(manifest.get_relative_name, range(len(manifest.labels))))
    if not all(names):
        raise UserError("the images are not files; audit the result of convert --manifest_file")
    if not all(names.issuperset(split.list_filenames()) for split in splits):
        raise UserError(f"{path} has changed since its conversion; pass it as --dataset_dir")
    return manifest


def merge_duplicate_groups(manifest: Manifest, result: AuditResult, component_ids: np.ndarray) -> Manifest:
    """Gives one group to each component that has duplicates, and moves those that span splits into the first.

    A component is a set of images that are connected by duplicates and groups. It keeps one of its group ids, if it
    has any, so that this id still matches in other files.
    """
    duplicated = {component_ids[each.images[0].index] for each in result.duplicate_sets}
    components = {
        image.path: x for image, x in zip(result.images, component_ids.tolist(), strict=True) if x in duplicated
    }
    groups, splits = list(manifest.groups or [""] * len(manifest.labels)), list(manifest.splits)
    members = collections.defaultdict(list)
    for row in range(len(groups)):
        members[components.get(manifest.get_relative_name(row))].append(row)
    for rows in (rows for component, rows in members.items() if component is not None):
        new_id = f"duplicates-{files.compute_digest(map(manifest.get_relative_name, rows))[:12]}"
        group = min(filter(None, (groups[row] for row in rows)), default=new_id)
        split = min((splits[row] for row in rows), key=("train", "validation", "test").index)
        for row in rows:
            groups[row], splits[row] = group, split
    return dataclasses.replace(manifest, groups=groups, splits=splits)
