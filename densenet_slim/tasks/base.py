"""The interface of a task. `logits` are always the network's raw outputs, float32 [N, len(class_names)]."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from densenet_slim.tasks.label_parsing import LabelCells
from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf

    from densenet_slim.tasks.scoring.statistics import Metrics, Units

Columns = dict[str, np.ndarray]  # each with a row for each image
Row = dict[str, Any]
OnnxOutputs = dict[str, tuple[str, type, list[int | None]]]  # by name: the tensor, its NumPy type and its shape
RAW_SUFFIX = "_without_temperature"


class ParsedLabels(NamedTuple):
    """The labels of a table's rows. Those that are not `is_labeled` have arbitrary values."""

    task: Task
    values: np.ndarray
    is_labeled: np.ndarray
    messages: Sequence[str] = ()


class Batch(NamedTuple):
    """A model's output for N images, to be scored."""

    logits: np.ndarray  # divided by the temperature
    raw_logits: np.ndarray
    thresholds: np.ndarray | None = None  # [N, classes], in place of the task's


class Target(NamedTuple):
    """The lowest sensitivity or specificity, at most one, that thresholds must reach on validation data."""

    sensitivity: float | None = None
    specificity: float | None = None


class Mistake(NamedTuple):
    """One wrong prediction, for the report. `prediction` precedes the name of `class_id`, and `truth` follows it."""

    image_index: int
    class_id: int
    prediction: str
    truth: str


class Section(NamedTuple):
    """A part of the report: a chart as SVG, or a table whose first row is its header."""

    title: str
    text: str = ""
    chart: bytes | None = None
    table: Sequence[Sequence[Any]] = ()


class Scores(NamedTuple):
    """What `task` keeps of a model's predictions for `labels`."""

    task: Task
    labels: np.ndarray
    per_image: Columns

    def estimate_metrics(self, units: Units) -> Metrics:
        return self.task.estimate_metrics(self.labels, self.per_image, units)

    def select_rows(self, rows: np.ndarray) -> Scores:
        return Scores(self.task, self.labels[rows], {name: each[rows] for name, each in self.per_image.items()})


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """The meaning of a data set's labels or of a model's outputs, and what training fitted for the latter.

    Attributes:
        class_names: The name of each output.
        temperature: The divisor of the logits that calibrates the probabilities.
        thresholds: Each class's lowest calibrated probability. Those of two exclusive classes sum to 1.
        cross_fitted_thresholds: One row of `thresholds` for each part of the validation data, fitted without it.
    """

    class_names: tuple[str, ...]
    temperature: float = 1.0
    thresholds: tuple[float, ...] | None = None
    cross_fitted_thresholds: tuple[tuple[float, ...], ...] | None = None

    name: ClassVar[str]  # the value of --label_mode
    title: ClassVar[str]  # for messages
    output_nouns: ClassVar[tuple[str, str]] = "class", "classes"
    activation: ClassVar[Literal["softmax", "sigmoid", None]]
    label_key: ClassVar[str]  # of a record
    label_dtype: ClassVar[type[np.generic]]
    has_classes: ClassVar[bool] = True  # whether an image is a member of classes, as opposed to having measurements
    uses_label_smoothing: ClassVar[bool] = False  # by default, in a recipe that has it
    selection_metrics: ClassVar[Mapping[str, int]]  # 1 where higher is better, and -1 where lower is
    prediction_fields: ClassVar[Sequence[str]]  # the keys of `list_predictions`, and the columns of classify's CSV
    summary_tags: ClassVar[Mapping[str, str]]  # the TensorBoard tag of each metric that eval logs
    mistakes_title: ClassVar[str] = "Most confident mistakes"
    stored_keys: ClassVar[Mapping[str, str]] = {  # stored key -> field name
        "class_names": "class_names",
        "temperature": "temperature",
        "thresholds": "thresholds",
        "cross_fitted_thresholds": "cross_fitted_thresholds",
    }

    def encode(self) -> Row:
        """Returns the entries that a model card and dataset.json store."""
        return self.encode_mode() | {key: getattr(self, field) for key, field in self.stored_keys.items()}

    @classmethod
    def encode_mode(cls) -> Row:
        """Returns the stored entries that name the task."""
        return {"label_mode": cls.name, "multi_label": cls.activation == "sigmoid"}

    @classmethod
    def decode(cls, document: Mapping[str, Any]) -> Self:
        def convert_lists(value: Any) -> Any:
            return tuple(map(convert_lists, value)) if isinstance(value, list) else value

        return cls(**{field: convert_lists(document[key]) for key, field in cls.stored_keys.items() if key in document})

    def remove_calibration(self) -> Self:
        return dataclasses.replace(self, temperature=1.0, thresholds=None, cross_fitted_thresholds=None)

    # Labels

    @property
    def label_shape(self) -> tuple[int, ...]:
        """The shape of one image's labels."""
        return (len(self.class_names),)

    @classmethod
    @abc.abstractmethod
    def parse_cells(cls, cells: LabelCells) -> ParsedLabels:
        """Parses a table's label columns. Raises UserError for an invalid or ambiguous cell."""

    @abc.abstractmethod
    def format_cells(self, labels: np.ndarray) -> dict[str, list[str]]:
        """Returns the columns that `parse_cells` reads as `labels`."""

    @abc.abstractmethod
    def describe_labels(self, labels: np.ndarray) -> list[str]:
        """Returns each output's name with its count or range in `labels`."""

    @abc.abstractmethod
    def list_memberships(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns pairs of an image's index and a stratum, by which splits and folds are balanced."""

    def merge_labels(self, first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
        """Returns the labels of an image that has two different rows in a table, or None if they contradict."""
        return None

    def has_conflict(self, labels: np.ndarray) -> bool:
        """Returns whether `labels` cannot all be those of one image."""
        return bool((np.fmax.reduce(labels) > np.fmin.reduce(labels)).any())

    def name_labels(self, labels: np.ndarray) -> list[tuple[str, ...]]:
        """Returns each image's labels as text."""
        return list(zip(*self.format_cells(labels).values(), strict=True))

    def list_choices(self, labels: np.ndarray) -> np.ndarray:
        """Returns [N, decisions]: the option that a label selects in each exclusive decision, or -1 for masked."""
        return np.zeros((len(labels), 0), int)

    def describe_choice(self, decision: int, option: int) -> tuple[str, str]:
        """Returns the action, and its class, that selects `option` in a decision of `list_choices`."""
        return "replace", self.class_names[option]

    def list_used_classes(self, labels: np.ndarray) -> np.ndarray:
        """Returns the ids of the classes for which a model needs an output, to be scored on `labels`."""
        return np.arange(len(self.class_names))

    @abc.abstractmethod
    def map_labels(self, labels: np.ndarray, output_ids: np.ndarray, output_count: int) -> np.ndarray:
        """Returns `labels` for a model of `output_count` outputs, of which class i is `output_ids[i]`."""

    # Training

    @classmethod
    def from_class_names(cls, class_names: Sequence[str]) -> Self:
        """Returns the task of a new model. Raises UserError if it cannot have those outputs."""
        return cls(tuple(class_names))

    def adapt_to_training(self, labels: np.ndarray, initial: Task | None) -> Self:
        """Returns the task of a run on `labels` whose weights start from a model of the task `initial`."""
        return self

    def can_reuse_head(self, initial: Task) -> bool:
        """Returns whether the logits of a model of `initial` mean the same for this task's classes."""
        return initial.activation == self.activation

    def select_positive_class(self, name: str | None) -> Self:
        """Applies --positive_class. Raises UserError if that does not apply."""
        if name is not None:
            raise UserError(f"--positive_class={name} applies only to single-label data with two classes")
        return self

    @property
    def positive_class_name(self) -> str | None:
        """The class that the binary metrics describe, if there are any."""
        return None

    def check_target(self, flag: str, has_positive_class: bool, labels: np.ndarray | None) -> list[str]:
        """Returns the classes with too few validation `labels` for the target `flag`. Raises UserError if all have."""
        raise UserError(f"{flag} needs two classes or multi-label data, but the data has {self.describe_outputs()}")

    def describe_outputs(self) -> str:
        return f"{len(self.class_names):,} {self.output_nouns[len(self.class_names) != 1]}"

    def compute_class_weights(self, labels: np.ndarray) -> np.ndarray:
        """Returns the `weights` of `compute_losses` that give each class of `labels` the same total weight.

        A class without examples gets 1.
        """
        raise UserError(f"--class_balance does not apply to {self.title}")

    def compute_known_fraction(self, labels: np.ndarray) -> float:
        """Returns the fraction of `labels` that is not masked."""
        return 1.0

    @abc.abstractmethod
    def compute_losses(
        self, logits: tf.Tensor, labels: tf.Tensor, smoothing: float = 0, weights: np.ndarray | None = None
    ) -> tf.Tensor:
        """Returns each image's training loss, [N]. A masked label adds 0 to the mean over the outputs."""

    @abc.abstractmethod
    def encode_targets(self, labels: np.ndarray) -> np.ndarray:
        """Returns [N, outputs] for a least-squares fit, with NaN for masked. A logit increases with its target."""

    def choose_selection_metric(self, labels: np.ndarray) -> str:
        """Returns the default of --selection_metric for the training `labels`."""
        return next(iter(self.selection_metrics))

    def calibrate(self, logits: np.ndarray, labels: np.ndarray, unit_hashes: np.ndarray, target: Target | None) -> Self:
        """Returns the task with what it fits on validation data. Images of one group share their `unit_hashes`."""
        return self

    # Prediction

    @property
    def output_affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The float32 scale and shift of each logit. `activation` follows them."""
        count = len(self.class_names)
        return np.full(count, 1 / self.temperature, np.float32), np.zeros(count, np.float32)

    @abc.abstractmethod
    def compute_outputs(self, logits: np.ndarray) -> np.ndarray:
        """Returns calibrated probabilities, or values. Raises UserError if a logit is not finite."""

    @abc.abstractmethod
    def invert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Returns logits for which `compute_outputs` gives `outputs`, at temperature 1."""

    def combine_logits(
        self, member_logits: Sequence[np.ndarray], members: Sequence[Task], mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the logits of the mean output of the `members` that `mask`, bool [members, N], selects."""
        pairs = zip(members, member_logits, strict=True)
        outputs = np.array([member.compute_outputs(logits.astype(np.float64)) for member, logits in pairs])
        weights = np.ones(outputs.shape[:2]) if mask is None else mask
        return self.invert_outputs((outputs * (weights / weights.sum(0))[..., None]).sum(0)).astype(np.float32)

    @abc.abstractmethod
    def describe_predictions(self, logits: np.ndarray) -> Row:
        """Returns the fields of the API's `Predictions`, other than `logits`."""

    @abc.abstractmethod
    def list_predictions(self, logits: np.ndarray, top_k: int | None, is_text: bool = False) -> list[list[Row]]:
        """Returns classify's entries for each image. With `top_k=None`, their number suits the task and the format."""

    @abc.abstractmethod
    def format_prediction(self, entry: Row) -> str:
        """Returns an entry of `list_predictions` for a terminal."""

    def list_explained_classes(self, logits: np.ndarray) -> list[list[int]]:
        """Returns the outputs of each image for which Grad-CAM draws a map by default."""
        return [[entry["class_id"] for entry in entries] for entries in self.list_predictions(logits, None)]

    @abc.abstractmethod
    def compare_decisions(self, logits: np.ndarray, other_logits: np.ndarray) -> np.ndarray:
        """Returns whether two models agree, for each of their decisions."""

    def build_decisions(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns the outputs that a SavedModel's `image_bytes` signature adds."""
        return {}

    def build_onnx_decisions(self, add_op: Callable[..., str], logits: str, predictions: str) -> OnnxOutputs:
        """Returns the outputs that an ONNX serving file adds for its one image. `add_op` is `GraphBuilder`'s."""
        return {}

    def describe_decision(self) -> str | None:
        """Returns how to decide from an export's `predictions`, unless that is evident."""
        return None

    # Scoring

    def collect_scores(self, labels: np.ndarray, batches: Iterable[Batch | np.ndarray]) -> Scores:
        """Reduces `batches`, or batches of logits, in the order of `labels`. It keeps no batch in memory."""
        parts, start = [], 0
        for each in batches:
            batch = each if isinstance(each, Batch) else Batch(each / np.float32(self.temperature), each)
            parts.append(self.reduce_batch(batch, labels[start : start + len(batch.logits)]))
            start += len(batch.logits)
        return Scores(self, labels, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    @abc.abstractmethod
    def reduce_batch(self, batch: Batch, labels: np.ndarray) -> Columns:
        """Returns the rows of `Scores.per_image` for `batch`."""

    @abc.abstractmethod
    def estimate_metrics(self, labels: np.ndarray, per_image: Columns, units: Units) -> Metrics:
        """Returns the metrics of the whole set, which include `loss`, and those of each output."""

    @abc.abstractmethod
    def merge_group_labels(self, labels: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels of each group of consecutive images from `starts`, and whether it has consistent ones."""

    @abc.abstractmethod
    def list_warnings(self, results: Row) -> list[str]:
        """Returns the signs of a useless model in `results`, the content of metrics.json."""

    @abc.abstractmethod
    def iterate_score_rows(self, scores: Scores, names: Sequence[str]) -> Iterator[list[Any]]:
        """Yields the header of scores.csv, and then a row for each of the images `names`."""

    @abc.abstractmethod
    def find_mistakes(self, scores: Scores, limit: int) -> list[Mistake]:
        """Returns the `limit` worst predictions, at most one for each image."""

    @abc.abstractmethod
    def list_headline_metrics(self) -> dict[str, str]:
        """Returns the names and titles of the metrics that eval prints, and that the report shows first."""

    @abc.abstractmethod
    def create_sections(self, scores: Scores, results: Row) -> list[Section]:
        """Returns the task's parts of the report. The first is shown beside the others."""


def check_finite(logits: np.ndarray) -> np.ndarray:
    """Returns `logits`. Raises UserError if one is NaN or infinite."""
    if not np.isfinite(logits).all():
        raise UserError("the model's logits contain NaN or infinity; if you lowered --precision, use float32")
    return logits
