"""Chooses eval's output directory, and writes its files without replacing any other file."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from densenet_slim.checkpoints.importers import resolver
from densenet_slim.data import catalog
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.evaluation.selection import Selection
from densenet_slim.inference.predictor import Predictor
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard

METRICS, SCORES, CLASSES, REPORT = "metrics.json", "scores.csv", "classes.csv", "report.html"
ARRAYS, GROUPS, SUBGROUPS = "scores.npz", "groups.csv", "subgroups.csv"
gfile = tf.io.gfile


class OutputDirectory:
    """The directory of one evaluation of `predictor`. Construction creates it.

    Attributes:
        path: `options.eval_dir`, or else a default that no other data set's results use.
        filenames: The files that this evaluation writes.
        dataset_title: The data set's name or, for a user's own images, the name of their directory or CSV.
        dataset_id: A digest of the data set's name and location.

    Raises:
        UserError: If an output would replace an input or a file that eval did not write, or `path` is not writable.
    """

    def __init__(self, options: EvalOptions, predictor: Predictor, selection: Selection) -> None:
        dataset, location = selection.examples.splits[0], files.make_absolute(options.dataset_dir or "")
        is_named = dataset.name != catalog.GENERIC_DATASET_NAME
        self.dataset_title = dataset.name if is_named else os.path.basename(location.rstrip("/"))
        self.dataset_id = files.compute_digest([dataset.name, "" if is_named else location])[:16]
        self.path = files.make_absolute(options.eval_dir or self._choose_default(options, predictor, selection))
        inputs = [member.source for member in predictor.members or [predictor]]
        inputs += [*dataset.input_paths, *filter(None, [options.subgroup_table])]
        self._guard = OutputGuard("eval", inputs)
        optional = {GROUPS: selection.units.is_grouped, SUBGROUPS: options.subgroup_columns, REPORT: options.report}
        self.filenames = [METRICS, SCORES, CLASSES, ARRAYS, *filter(optional.get, optional)]
        try:
            self._guard.check(os.path.join(self.path, filename) for filename in self.filenames)
            gfile.makedirs(self.path)
        except (OSError, tf.errors.OpError) as error:
            raise UserError(f"cannot write to {self.path} ({error}); pass another --eval_dir") from None

    def _choose_default(self, options: EvalOptions, predictor: Predictor, selection: Selection) -> str:
        """The default is in the training directory or, for weights and exports, in the working directory."""
        source = predictor.source
        base = f"eval_{selection.split_name}_{os.path.basename(source.rstrip('/'))}"
        if predictor.members or (not resolver.is_hub_name(source) and is_checkpoint_prefix(source)):
            path = files.make_absolute(options.checkpoint_path)
            base = os.path.join(path if gfile.isdir(path) else os.path.dirname(source), f"eval_{selection.split_name}")
        titled = base + "_" + re.sub(r"[^\w.-]", "_", self.dataset_title)
        numbered = (f"{titled}_{number}" for number in itertools.count(2))
        for candidate in itertools.chain([titled] if selection.is_training_data is False else [base, titled], numbered):
            stored = read_metrics(candidate)
            is_same_title = stored.get("dataset", self.dataset_title) == self.dataset_title
            if is_same_title and stored.get("dataset_id", self.dataset_id) == self.dataset_id:
                break
            if candidate == base and selection.is_training_data:
                break  # the run's own data, moved or converted again
        return candidate

    def open_file(self, filename: str) -> contextlib.AbstractContextManager[Any]:
        """Returns `open_output` for `filename` in this directory."""
        return open_output(self._guard, self.path, filename)

    def remove_earlier_outputs(self) -> None:
        """Deletes the files that an earlier evaluation wrote and that this one does not replace."""
        for filename in {GROUPS, SUBGROUPS, REPORT}.difference(self.filenames):
            if self._guard.is_own_output(path := os.path.join(self.path, filename)):
                gfile.remove(path)


@contextlib.contextmanager
def open_output(guard: OutputGuard, directory: str, filename: str) -> Iterator[Any]:
    """Yields a file for text or bytes that replaces `filename` once it is complete, and records it with `guard`."""
    with files.convert_io_errors():
        with files.write_atomically(directory) as staging, gfile.GFile(os.path.join(staging, filename), "w") as file:
            yield file
        guard.record([os.path.join(directory, filename)])


def is_checkpoint_prefix(path: str) -> bool:
    """Returns whether `path` is the prefix of a TensorFlow checkpoint's files."""
    return gfile.exists(path + ".index")


def read_metrics(directory: str) -> dict[str, Any]:
    """Returns the content of the metrics.json in `directory`, which is empty if that is missing or corrupt."""
    try:
        return dict(json.loads(files.read_bytes(files.make_absolute(os.path.join(directory, METRICS)))))
    except (OSError, tf.errors.OpError, ValueError, TypeError):
        return {}
