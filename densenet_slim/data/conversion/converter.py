"""Converts a source to a directory of TFRecords. Readers reject the directory until the conversion is complete."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable

import filelock
import numpy as np

from densenet_slim.data import catalog, splitting
from densenet_slim.data.conversion import conversion_report, image_validation, manifest_file, writer
from densenet_slim.data.conversion.conversion_memo import LOCATION_DTYPE, ConversionMemo
from densenet_slim.data.conversion.image_validation import ValidatedManifest
from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.records import metadata, record_store, tfds_store
from densenet_slim.data.settings import (
    DEFAULT_VALIDATION_FRACTION,
    HELD_OUT,
    ConversionResult,
    ConvertOptions,
    IntensitySetting,
)
from densenet_slim.data.sources import source_factory
from densenet_slim.utils import cache_entries, files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard
from densenet_slim.utils.progress import print_message

_FLOWERS_VALIDATION_FRACTION = 350 / 3670  # as in slim
_REPORTED_DIRECTORIES: set[str] = set()  # cache entries whose messages this process has printed
Splitter = Callable[["Conversion", ValidatedManifest], dict[str, np.ndarray]]


def assign_splits(conversion: "Conversion", validated: ValidatedManifest) -> dict[str, np.ndarray]:
    """Returns the shuffled readable rows of each split that has any."""
    manifest, rng, splits = conversion.manifest, np.random.default_rng(conversion.seed), validated.group_rows_by_split()
    if conversion.holds_out and conversion.fraction and len(train := splits["train"]):
        hashes = validated.image_info["content_hash"][train], validated.group_hashes[train]
        mask = splitting.select_validation(
            manifest.task, manifest.labels[train], *hashes, conversion.fraction, conversion.seed
        )
        splits["train"], splits["validation"] = train[~mask], train[mask]
    return {split: rng.permutation(rows) for split, rows in splits.items() if len(rows)}


@dataclasses.dataclass(frozen=True, eq=False)
class Conversion:
    """A manifest, and all else that affects its records."""

    manifest: Manifest
    source_path: str | None  # of a user's source; it selects the memo
    intensity_range: IntensitySetting
    name: str = catalog.GENERIC_DATASET_NAME
    fraction: float = DEFAULT_VALIDATION_FRACTION
    seed: int = 0
    splitter: Splitter = assign_splits

    @functools.cached_property
    def digest(self) -> str:
        """The `source` key of dataset.json. Its parts are fixed, so that stored records match their source."""
        manifest = self.manifest
        table = [manifest.task.class_names, manifest.labels.tobytes(), manifest.splits, manifest.groups]
        parts = [1, self.name, manifest.digest, *table, self.fraction, self.seed]
        settings = [self.intensity_range, manifest.settings.group_namespace, False]
        return files.compute_digest(parts + settings if any(settings) else parts)

    @functools.cached_property
    def status_digest(self) -> str:
        """A digest of the remaining inputs. If it differs from the stored one, the images themselves are compared."""
        manifest = self.manifest
        inputs = [manifest.task.encode(), manifest.settings.detects_groups, decoding.describe_decoders()]
        return files.compute_digest([files.compute_status_digest(manifest.file_status), *inputs])

    @property
    def holds_out(self) -> bool:
        """Whether the splitter divides the manifest's training rows."""
        has_official_splits = self.name != "flowers" and not source_factory.is_user_dataset(self.name)
        return not has_official_splits and "validation" not in self.manifest.splits

    @property
    def cache_directory(self) -> str:
        key = files.compute_digest([self.source_path, self.digest, self.status_digest, self.splitter.__name__])
        return os.path.join(files.get_cache_directory(cache_entries.CONVERTED), key)


@files.convert_io_errors()
def convert_dataset(options: ConvertOptions) -> ConversionResult:
    """Converts `options.source`, or a public data set, into `options.dataset_dir`, or writes its manifest.

    Returns:
        A summary of the data set. If the directory already contains it, nothing is written and the result is the same.

    Raises:
        UserError: The source or an option is invalid, or the directory contains another data set.
    """
    name = options.dataset_name or catalog.GENERIC_DATASET_NAME
    output = files.make_absolute(options.dataset_dir or options.manifest_file or "")
    catalog.check_name(name)
    fraction = _resolve_validation_fraction(name, options.validation_fraction)
    source_factory.check_options(name, options)
    if name.startswith(catalog.TFDS_PREFIX):
        store = tfds_store.prepare_dataset(name.removeprefix(catalog.TFDS_PREFIX), output)
        print_message(f"{store.directory} is ready. Read it with --dataset_name={name} --dataset_dir={output}")
        return ConversionResult(output, store.count_records(), list(store.task.class_names), [], [])
    if options.dataset_dir and files.exists(output) and not files.is_directory(output):
        raise UserError(f"--dataset_dir={output} is a file, not an output directory; did you mean --source?")
    is_file_source = options.source and (name == "flowers" or source_factory.is_user_dataset(name))
    guard = OutputGuard("convert", [os.fspath(options.source or "")] if is_file_source else [])
    guard.check_location(output)
    if not options.source and options.validation_fraction is None and (existing := _open_existing(name, output)):
        print_message(f"{output} already contains {name}; nothing to do.")
        return _make_result(existing)
    manifest = source_factory.read_manifest(name, options)
    if options.manifest_file:
        conversion_report.print_messages(manifest)
        manifest_file.write_manifest(manifest, output, guard)
        return ConversionResult(
            output, dict(collections.Counter(manifest.splits)), list(manifest.task.class_names), [], []
        )
    if options.validation_fraction and "validation" in manifest.splits:
        raise UserError(f"--source={options.source} has a validation split already; omit --validation_fraction")
    path = files.make_absolute(options.source) if options.source and source_factory.is_user_dataset(name) else None
    if not write_if_absent(output, Conversion(manifest, path, options.intensity_range, name, fraction, options.seed)):
        print_message(f"{output} is already converted from this source; nothing to do.")
    return _make_result(record_store.open_converted(output))


def convert_into_cache(path: str, manifest: Manifest) -> cache_entries.Lease:
    """Converts the source at `path` with the default split settings, and returns a lease on its directory in the cache.

    Earlier conversions of `path` are deleted, except those in use.
    """
    conversion, window = Conversion(manifest, path, None), manifest.settings.intensity_range
    # The conversion without `window` is equivalent if it has no high-bit-depth image or inferred the same range.
    stored = metadata.read_metadata(conversion.cache_directory)
    if window and not (stored and stored.intensity_range in (None, window)):
        conversion = dataclasses.replace(conversion, intensity_range=window)
    lease = cache_entries.Lease(directory := conversion.cache_directory)
    if not metadata.read_metadata(directory):
        print_message(f"Converting {path} into the cache. Later runs reuse it until the files change.")
        cache_entries.mark_replaceable(directory, path)
        write_if_absent(directory, conversion)
    elif directory not in _REPORTED_DIRECTORIES:
        conversion_report.print_messages(manifest)
        conversion_report.print_reports(directory)
    _REPORTED_DIRECTORIES.add(directory)
    cache_entries.remove_conversions(path)
    return lease


def _resolve_validation_fraction(name: str, requested: float | None) -> float:
    if name == "flowers" or source_factory.is_user_dataset(name):
        default = _FLOWERS_VALIDATION_FRACTION if name == "flowers" else DEFAULT_VALIDATION_FRACTION
        return default if requested is None else requested
    if requested:
        raise UserError(f"--dataset_name={name} keeps its official splits; omit --validation_fraction={requested}")
    return 0.0


def _open_existing(name: str, directory: str) -> record_store.RecordStore | None:
    """Opens the public data set `name` if this converter or slim's has written it to `directory`."""
    if metadata.read_metadata(directory):
        return record_store.open_converted(directory, name)
    if not files.is_directory(directory) or metadata.is_incomplete(directory):
        return None
    has_splits = set(catalog.KNOWN_DATASETS[name].splits[:2]) <= set(record_store.find_slim_shards(name, directory))
    return record_store.open_slim(name, directory) if has_splits else None


def _make_result(store: record_store.RecordStore) -> ConversionResult:
    skipped, duplicates = (
        conversion_report.read_report(store.directory, filename) for filename in conversion_report.REPORT_TITLES
    )
    return ConversionResult(store.directory, store.count_records(), list(store.task.class_names), skipped, duplicates)


def write_if_absent(directory: str, conversion: Conversion) -> bool:
    """Returns False if `directory` already has this conversion. A lock serializes writers of a local directory."""
    files.make_directories(directory)
    with contextlib.nullcontext() if files.is_remote(directory) else filelock.FileLock(f"{directory}/.lock"):
        existing = metadata.read_metadata(directory)
        if existing is None:
            _write_dataset(directory, conversion)
        elif (existing.source_digest, existing.task.name) != (conversion.digest, conversion.manifest.task.name) or not (
            existing.status_digest == conversion.status_digest or _has_same_examples(directory, conversion, existing)
        ):
            raise UserError(
                f"{directory} contains data converted from other files or with other options; "
                "delete it, or choose another --dataset_dir"
            )
    if conversion.source_path:
        metadata.store_source_location(conversion.digest, conversion.source_path, conversion.manifest.settings.encode())
    return existing is None


def _has_same_examples(directory: str, conversion: Conversion, existing: metadata.DatasetMetadata) -> bool:
    """Compares the pixels, labels and groups of the manifest with those of the records."""
    manifest, store = conversion.manifest, record_store.open_converted(directory)
    image_info, _ = image_validation.validate_images(
        manifest, ConversionMemo(conversion.source_path, manifest).image_info
    )

    def list_examples(
        content_hashes: np.ndarray, group_hashes: np.ndarray, labels: np.ndarray
    ) -> list[tuple[int, int, bytes]]:
        groups = group_hashes * bool(existing.status_digest)  # Records without that digest store no groups.
        return list(zip(content_hashes.tolist(), groups.tolist(), (row.tobytes() for row in labels), strict=True))

    indexes = map(store.get_index, store.shards)
    stored = [
        each for index in indexes for each in list_examples(index.content_hashes, index.group_hashes, index.labels)
    ]
    columns = image_info["content_hash"], image_validation.compute_group_hashes(manifest, image_info), manifest.labels
    return sorted(stored) == sorted(list_examples(*(column[image_info["bytes"] > 0] for column in columns)))


def _make_metadata(
    conversion: Conversion, validated: ValidatedManifest, shards: dict[str, dict[str, int]]
) -> metadata.DatasetMetadata:
    manifest, holds_out = conversion.manifest, conversion.holds_out
    return metadata.DatasetMetadata(
        conversion.name,
        manifest.task,
        shards,
        conversion.digest,
        conversion.status_digest,
        split_origins={"train": HELD_OUT, "validation": HELD_OUT} if holds_out else {},
        is_unsplit=holds_out and source_factory.is_user_dataset(conversion.name) and set(manifest.splits) == {"train"},
        seed=conversion.seed,
        intensity_range=validated.intensity_range,
        settings=manifest.settings.remove_paths().encode(),
    )


def _write_dataset(directory: str, conversion: Conversion) -> None:
    name, manifest = conversion.name, conversion.manifest
    _remove_partial_outputs(directory, name)
    conversion_report.print_messages(manifest)
    memo = ConversionMemo(conversion.source_path, manifest)
    image_info, skipped = image_validation.validate_images(manifest, memo.image_info)
    intensity_range = image_validation.select_intensity_range(manifest, image_info, conversion.intensity_range)
    conversion_report.print_intensity_range(intensity_range)
    group_hashes = image_validation.compute_group_hashes(manifest, image_info)
    validated = ValidatedManifest(manifest, image_info, group_hashes, intensity_range)
    splits = conversion.splitter(conversion, validated)
    duplicates = image_validation.find_cross_split_duplicates(manifest, image_info, splits)
    reports = {
        filename: lines
        for filename, lines in zip(conversion_report.REPORT_TITLES, (skipped, duplicates), strict=True)
        if lines
    }
    with files.write_atomically(directory, [metadata.FILENAME], metadata.STAGING_NAME, keep_on_error=True) as staging:
        reusable, locations = memo.find_reusable_records(validated), np.zeros(len(image_info), LOCATION_DTYPE)
        shards: dict[str, dict[str, int]] = {}
        for split, rows in splits.items():
            first_shard = sum(map(len, shards.values()))
            shards[split], locations[rows] = writer.write_split(staging, name, split, validated, rows, reusable)
            locations["shard"][rows] += first_shard
        _make_metadata(conversion, validated, shards).write(staging)
        for filename, lines in reports.items():
            files.write_bytes(os.path.join(staging, filename), os.fsencode("\n".join(lines) + "\n"))
    memo.save(validated, [os.path.join(directory, shard) for split in shards.values() for shard in split], locations)
    conversion_report.print_reports(directory)
    if conversion.source_path:
        conversion_report.print_groups(manifest, validated.group_hashes[image_info["bytes"] > 0])
    conversion_report.print_summary(directory, manifest, splits, conversion.fraction)


def _remove_partial_outputs(directory: str, name: str) -> None:
    """Deletes the files that an interrupted conversion published. Raises UserError if other files would be replaced."""
    paths = [path for shards in record_store.find_slim_shards(name, directory).values() for path in shards]
    index_filenames = map(metadata.INDEX_FILENAME.format, catalog.SPLITS)
    for filename in (metadata.FILENAME, metadata.LABELS_FILENAME, *conversion_report.REPORT_TITLES, *index_filenames):
        paths += files.list_matching_files(directory, filename)
    # dataset.json is staged before any file is published, and is published last.
    if paths and not files.exists(os.path.join(directory, metadata.STAGING_NAME, metadata.FILENAME)):
        raise UserError(f"{paths[0]} would be overwritten; delete it, or choose another --dataset_dir")
    for path in paths:  # `files.write_atomically` deletes the staging directory next.
        files.replace_path(path, os.path.join(directory, metadata.STAGING_NAME, os.path.basename(path)))
