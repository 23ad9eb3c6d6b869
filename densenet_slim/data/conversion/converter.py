"""Converts a source to a directory of TFRecords. Readers reject the directory until the conversion is complete."""

import contextlib
import dataclasses
import functools
import os

import filelock
import numpy as np

from densenet_slim.data import catalog, migration, splitting
from densenet_slim.data.conversion import conversion_report, image_validation, writer
from densenet_slim.data.conversion.conversion_memo import LOCATION_DTYPE, ConversionMemo
from densenet_slim.data.conversion.image_validation import ValidatedSource
from densenet_slim.data.manifest import Source
from densenet_slim.data.options import (
    DEFAULT_VALIDATION_FRACTION,
    PER_IMAGE,
    ConversionResult,
    ConvertOptions,
    IntensitySetting,
    SourceOptions,
    SplitOrigin,
    format_intensity_range,
)
from densenet_slim.data.records import metadata, record_store, tfds_store
from densenet_slim.data.sources import source_factory
from densenet_slim.utils import cache_entries, files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard
from densenet_slim.utils.progress import print_message

_FLOWERS_VALIDATION_FRACTION = 350 / 3670  # As in slim.
_REPORTED_DIRECTORIES: set[str] = set()  # Cache entries whose messages this process has printed.


@dataclasses.dataclass(frozen=True, eq=False)
class _Conversion:
    """A source, and every setting that affects its records."""

    name: str
    source: Source
    fraction: float
    seed: int
    intensity_range: IntensitySetting = None
    version_1: bool = False
    source_path: str | None = None  # Of a user's source. It selects the memo, and does not affect the records.

    @functools.cached_property
    def digest(self) -> str:
        """The `source` key of dataset.json. With default settings, it equals that of release 0.2.0."""
        source = self.source
        table = [source.class_names, source.labels.tobytes(), source.splits, source.groups]
        parts = [metadata.FORMAT_VERSION, self.name, source.digest, *table, self.fraction, self.seed]
        settings = [self.intensity_range, source.group_namespace, self.version_1]
        return files.compute_digest(parts + settings if any(settings) else parts)

    @functools.cached_property
    def status_digest(self) -> str:
        return files.compute_status_digest(self.source.file_status)

    @property
    def is_carved(self) -> bool:
        """Whether the splitter divides the source's training rows."""
        has_official_splits = self.name != "flowers" and not source_factory.is_user_dataset(self.name)
        return not has_official_splits and "validation" not in self.source.splits


@files.convert_io_errors()
def convert_dataset(options: ConvertOptions) -> ConversionResult:
    """Converts `options.source`, or a public data set, into `options.dataset_dir`.

    Args:
        options: The flags of download_and_convert_data.py.

    Returns:
        A summary of the data set. If the directory already contains it, nothing is written and the result is the same.

    Raises:
        UserError: The source or an option is invalid, or the directory contains another data set.
    """
    name, directory = options.dataset_name or catalog.GENERIC_DATASET_NAME, files.make_absolute(options.dataset_dir)
    catalog.check_name(name)
    fraction = _resolve_validation_fraction(name, options.validation_fraction)
    source_factory.check_options(name, options)
    if name.startswith(catalog.TFDS_PREFIX):
        store = tfds_store.prepare_dataset(name.removeprefix(catalog.TFDS_PREFIX), directory)
        print_message(f"{store.directory} is ready. Read it with --dataset_name={name} --dataset_dir={directory}")
        return ConversionResult(directory, store.count_records(), store.class_names, [], [])
    if files.exists(directory) and not files.is_directory(directory):
        raise UserError(f"--dataset_dir={directory} is a file, not an output directory; did you mean --source?")
    if options.source and (name == "flowers" or source_factory.is_user_dataset(name)):
        OutputGuard("convert", [options.source]).check_location(directory)
    if not options.source and options.validation_fraction is None and (existing := _open_existing(name, directory)):
        print_message(f"{directory} already contains {name}; nothing to do.")
        return _make_result(existing)
    source = source_factory.read_source(name, options)
    if options.validation_fraction and "validation" in source.splits:
        raise UserError(f"--source={options.source} has a validation split already; omit --validation_fraction")
    path = files.make_absolute(options.source) if options.source and source_factory.is_user_dataset(name) else None
    conversion = _Conversion(name, source, fraction, options.seed, options.intensity_range, source_path=path)
    if not _write_if_absent(directory, conversion):
        print_message(f"{directory} is already converted from this source; nothing to do.")
    return _make_result(record_store.open_converted(directory))


def convert_into_cache(path: str, options: SourceOptions) -> cache_entries.Lease:
    """Converts a user's source with the default split settings, and returns a lease on its directory in the cache.

    Earlier conversions of `path` are deleted, except those in use and those for runs of format version 1.
    """
    source = source_factory.read_user_source(path, options, "dataset_dir")
    conversion = _Conversion(catalog.GENERIC_DATASET_NAME, source, DEFAULT_VALIDATION_FRACTION, 0, source_path=path)
    if options.version_1:
        return _write_into_cache(path, dataclasses.replace(conversion, intensity_range=PER_IMAGE, version_1=True))
    if options.intensity_range:
        # The conversion without the setting is equivalent if it has no deep image or inferred the same range.
        stored = metadata.read_metadata(_get_cache_directory(path, conversion))
        if not stored or stored.intensity_range not in (None, options.intensity_range):
            conversion = dataclasses.replace(conversion, intensity_range=options.intensity_range)
    return _write_into_cache(path, conversion)


def _get_cache_directory(path: str, conversion: _Conversion) -> str:
    cache_key = files.compute_digest(
        [path, conversion.digest, conversion.status_digest, conversion.source.uses_patient_ids]
    )
    return os.path.join(files.get_cache_directory(cache_entries.CONVERTED), cache_key)


def _write_into_cache(path: str, conversion: _Conversion) -> cache_entries.Lease:
    _check_ambiguities(conversion)
    directory = _get_cache_directory(path, conversion)
    lease = cache_entries.Lease(directory)
    if not metadata.read_metadata(directory):
        print_message(f"Converting {path} into the cache. Later runs reuse it until the files change.")
        if not conversion.version_1:
            cache_entries.mark_replaceable(directory, path)
        _write_if_absent(directory, conversion)
    elif directory not in _REPORTED_DIRECTORIES:
        conversion_report.print_messages(conversion.source)
        conversion_report.print_reports(directory)
    _REPORTED_DIRECTORIES.add(directory)
    if not conversion.version_1:
        cache_entries.remove_conversions(path)
    return lease


def _check_ambiguities(conversion: _Conversion) -> None:
    if conversion.source.ambiguities and not conversion.version_1:
        raise UserError(conversion.source.ambiguities[0])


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
    return ConversionResult(store.directory, store.count_records(), store.class_names, skipped, duplicates)


def _write_if_absent(directory: str, conversion: _Conversion) -> bool:
    """Returns False if `directory` already has this conversion. A lock serializes writers of a local directory."""
    _check_ambiguities(conversion)
    files.make_directories(directory)
    with contextlib.nullcontext() if files.is_remote(directory) else filelock.FileLock(f"{directory}/.lock"):
        existing = metadata.read_metadata(directory)
        if existing is None:
            _write_dataset(directory, conversion)
        elif existing.source != conversion.digest or not (
            existing.source_status == conversion.status_digest or _has_same_images(directory, conversion)
        ):
            raise UserError(
                f"{directory} contains data converted from other files or with other options; "
                "delete it, or choose another --dataset_dir"
            )
    return existing is None


def _has_same_images(directory: str, conversion: _Conversion) -> bool:
    """Compares the pixels and labels of the source with those of the records, for files whose status has changed."""
    source = conversion.source
    image_info, _ = image_validation.validate_images(source, ConversionMemo(conversion.source_path, source).image_info)
    store, readable = record_store.open_converted(directory), image_info["bytes"] > 0

    def sort_examples(content_hashes: np.ndarray, labels: np.ndarray) -> list[tuple[int, object]]:
        return sorted(zip(content_hashes.tolist(), labels.tolist(), strict=True))

    indexes = [store.get_index(split) for split in store.shards]
    stored = (np.concatenate([index.content_hashes for index in indexes]), np.concatenate([i.labels for i in indexes]))
    return sort_examples(*stored) == sort_examples(image_info["content_hash"][readable], source.labels[readable])


def _assign_splits(conversion: _Conversion, validated: ValidatedSource) -> dict[str, np.ndarray]:
    """Returns the shuffled readable rows of each split that has any."""
    source, rng = conversion.source, np.random.default_rng(conversion.seed)
    readable = validated.image_info["bytes"] > 0
    if conversion.version_1:
        readable[migration.find_rejected_rows(source, np.flatnonzero(readable))] = False
    source_splits = np.array(source.splits, object)
    splits = {split: np.flatnonzero(readable & (source_splits == split)) for split in catalog.SPLITS}
    if conversion.is_carved and conversion.fraction and len(train := splits["train"]):
        labels, info, groups = source.labels[train], validated.image_info[train], validated.group_hashes[train]
        if conversion.version_1:
            mask = migration.select_converter_validation(labels, info, groups, conversion.fraction, rng)
        else:
            mask = splitting.select_validation(
                labels, info["content_hash"], groups, conversion.fraction, conversion.seed
            )
        splits["train"], splits["validation"] = train[~mask], train[mask]
    return {split: rng.permutation(rows) for split, rows in splits.items() if len(rows)}


def _make_metadata(
    conversion: _Conversion, validated: ValidatedSource, shards: dict[str, dict[str, int]]
) -> metadata.DatasetMetadata:
    source, is_carved = conversion.source, conversion.is_carved and not conversion.version_1
    origins: dict[str, SplitOrigin] = {"train": "carved", "validation": "carved"} if is_carved else {}
    return metadata.DatasetMetadata(
        conversion.name,
        source.class_names,
        source.labels.ndim == 2,
        shards,
        conversion.digest,
        conversion.status_digest,
        split_origins=origins,
        is_unsplit=is_carved and source_factory.is_user_dataset(conversion.name) and set(source.splits) == {"train"},
        seed=conversion.seed,
        intensity_range=validated.intensity_range,
    )


def _write_dataset(directory: str, conversion: _Conversion) -> None:
    name, source = conversion.name, conversion.source
    _remove_partial_outputs(directory, name)
    conversion_report.print_messages(source)
    memo = ConversionMemo(conversion.source_path, source)
    image_info, skipped = image_validation.validate_images(source, memo.image_info)
    intensity_range = image_validation.select_intensity_range(source, image_info, conversion.intensity_range)
    if intensity_range == PER_IMAGE:
        print_message("Scaling each image of over 8 bits by its DICOM window, or else by its own bit depth.")
    elif intensity_range:
        print_message(
            f"Scaling images of over 8 bits with --intensity_window={format_intensity_range(intensity_range)}"
        )
    validated = ValidatedSource(
        source, image_info, image_validation.compute_group_hashes(source, image_info), intensity_range
    )
    splits = _assign_splits(conversion, validated)
    duplicates = image_validation.find_cross_split_duplicates(source, image_info, splits)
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
        conversion_report.print_groups(source, validated.group_hashes[image_info["bytes"] > 0])
    conversion_report.print_summary(directory, source, splits, conversion.fraction)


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
