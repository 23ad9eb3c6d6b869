"""Classify's predictions, and their output formats: text, CSV and JSON Lines."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple, TextIO

import numpy as np

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.inference import postprocessing
from densenet_slim.utils import text


class ClassPrediction(NamedTuple):
    class_id: int
    label: str
    probability: float
    present: bool | None  # multi-label: whether the probability reaches the class's threshold


ImagePredictions = list[ClassPrediction]  # for one image, in the order of `postprocessing.rank_classes`


def list_top_predictions(logits: np.ndarray, card: ModelCard, top_k: int) -> list[ImagePredictions]:
    """Returns each image's `top_k` classes and, for a multi-label model, every other class that is present."""
    probabilities = postprocessing.compute_probabilities(logits, card.multi_label, card.temperature)
    present = postprocessing.apply_thresholds(probabilities, card) & card.multi_label

    def describe_class(index: int, class_id: int) -> ClassPrediction:
        is_present = bool(present[index, class_id]) if card.multi_label else None
        return ClassPrediction(class_id, card.class_names[class_id], float(probabilities[index, class_id]), is_present)

    return [
        [describe_class(index, k) for k in order[(np.arange(len(order)) < top_k) | present[index, order]].tolist()]
        for index, order in enumerate(postprocessing.rank_classes(logits, card))
    ]


def create_writer(format: str | None, file: TextIO, multi_label: bool) -> Callable[[str, ImagePredictions], None]:
    """Writes any header to `file`, and returns a function that writes one image's path and predictions."""
    if format == "csv":
        text.write_csv(file, [["path", "class_id", "label", "probability", "present" if multi_label else "rank"]])
        return functools.partial(_write_csv, file)
    return functools.partial(_write_json if format == "jsonl" else _write_text, file)


def _write_csv(file: TextIO, path: str, prediction: ImagePredictions) -> None:
    for rank, entry in enumerate(prediction, 1):
        text.write_csv(file, [[path, *entry[:3], rank if entry.present is None else entry.present]])


def _write_json(file: TextIO, path: str, prediction: ImagePredictions) -> None:
    entries = [{name: value for name, value in entry._asdict().items() if value is not None} for entry in prediction]
    file.write(text.escape_surrogates(json.dumps({"path": path, "predictions": entries}, ensure_ascii=False)) + "\n")


def _write_text(file: TextIO, path: str, prediction: ImagePredictions) -> None:
    marks = {None: "", True: "yes  ", False: "no   "}
    lines = [path, *(f"  {entry.probability:6.1%}  {marks[entry.present]}{entry.label}" for entry in prediction)]
    encoding = file.encoding or "utf-8"  # a terminal's encoding may lack some characters
    for line in lines:
        file.write(text.escape_unprintable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
