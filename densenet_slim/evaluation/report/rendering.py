"""Renders the evaluation report: one self-contained HTML page without scripts."""

import base64
import collections
import io
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from densenet_slim.checkpoints import storage
from densenet_slim.evaluation.examples import Examples
from densenet_slim.evaluation.report import charts
from densenet_slim.evaluation.scores import Scores
from densenet_slim.inference import grad_cam
from densenet_slim.inference.predictor import Predictor
from densenet_slim.transforms.image_size import format_image_size
from densenet_slim.utils import files, templates

MAX_MATRIX_CLASSES = 20
_MAX_ROC_CURVES = 10
_MAX_CONFUSIONS = 6
_MAX_MISTAKES = 12


def render_template(filename: str, **context: Any) -> str:
    """Returns the page of the template `filename`, which lies beside this module. Every value is escaped."""
    environment = templates.create_template_environment(pathlib.Path(__file__).parent)
    environment.filters |= {"svg": _encode_svg_uri, "jpeg": _encode_jpeg_uri, "basename": os.path.basename}
    return environment.get_template(filename).render(**context)


def render_report(
    results: dict[str, Any], scores: Scores, examples: Examples, predictor: Predictor, member_mask: np.ndarray
) -> str:
    """Returns the HTML page. `results` is the content of metrics.json, and `member_mask` is `Selection`'s."""
    is_binary = results["positive_class"] is not None
    classes = [row for row in results["classes"] if row["support"] or row.get("predicted") or row.get("negatives")]
    return render_template(
        "report.html",
        image_size=format_image_size(scores.card.transform.size),
        roc=_plot_two_class_roc(scores, results) if is_binary and results["auroc"] is not None else None,
        results=results,
        names=scores.card.class_names,
        fitted=scores.card.thresholds is not None,
        curves=results["step"] and charts.plot_training_curves(read_history(predictor.source), results["step"]),
        reliability=charts.plot_reliability(scores.calibration),
        classes=sorted(classes, key=lambda row: (row["f1"] is None, row["f1"] or 0, -row["support"])),
        has_heat_maps=grad_cam.is_available(predictor),
        mistakes=list(_describe_mistakes(scores, examples, predictor, member_mask)),
        **(_describe_roc(scores) if scores.card.multi_label else _describe_confusion(scores)),
    )


def read_history(prefix: str) -> list[dict[str, Any]]:
    """Returns the numeric fields of the metrics.jsonl of the checkpoint `prefix`, one row per step.

    Where a resumed run repeated a step, the later values take precedence.
    """
    path = os.path.join(os.path.dirname(prefix).removesuffix(os.sep + storage.BEST_DIRECTORY), "metrics.jsonl")
    rows: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for line in files.read_bytes(path).splitlines() if tf.io.gfile.exists(path) else ():
        try:
            row = {name: value for name, value in json.loads(line).items() if isinstance(value, int | float)}
            rows[int(row["step"])] |= row
        except (ValueError, KeyError, AttributeError, OverflowError):
            continue  # for example, a partially written line
    return [rows[step] for step in sorted(rows)]


def _describe_confusion(scores: Scores) -> dict[str, Any]:
    """Plots the confusion matrix of the classes that occur, limited to the most confused MAX_MATRIX_CLASSES."""
    pair_counts = collections.Counter(zip(scores.labels.tolist(), scores.per_image["predicted"].tolist(), strict=True))
    confusions = [(pair, count) for pair, count in pair_counts.most_common() if pair[0] != pair[1]]
    occurring = np.unique(list(pair_counts)).tolist()
    confused = [class_id for pair, _ in confusions for class_id in pair]
    shown = sorted(list(dict.fromkeys(confused + occurring))[:MAX_MATRIX_CLASSES])
    counts = np.array([[pair_counts[true_id, predicted_id] for predicted_id in shown] for true_id in shown])
    names = [scores.card.class_names[class_id] for class_id in shown]
    chart = charts.plot_confusion_matrix(counts, scores.per_class["support"][shown], names)
    return {"chart": chart, "shown": len(shown), "total": len(occurring), "confusions": confusions[:_MAX_CONFUSIONS]}


def _describe_roc(scores: Scores) -> dict[str, Any]:
    """Plots the ROC curves of the classes with the lowest AUROC."""
    areas = scores.per_class["auroc"]
    total = int(np.isfinite(areas).sum())
    shown = np.argsort(areas)[: min(total, _MAX_ROC_CURVES)]  # NaN sorts last
    names = [scores.card.class_names[class_id] for class_id in shown]
    probabilities, labels = scores.per_image["probabilities"][:, shown], scores.labels[:, shown]
    chart = charts.plot_roc_curves(probabilities, labels, names) if total else None
    return {"chart": chart, "shown": len(shown), "total": total, "confusions": []}


def _plot_two_class_roc(scores: Scores, results: dict[str, Any]) -> bytes:
    class_id = scores.card.class_names.index(results["positive_class"])
    labels = (scores.labels == class_id).astype(np.int8)
    point = 1 - results["specificity"], results["sensitivity"]
    return charts.plot_operating_point(scores.per_image["probabilities"][:, class_id], labels, point)


def _describe_mistakes(
    scores: Scores, examples: Examples, predictor: Predictor, member_mask: np.ndarray
) -> Iterator[dict[str, Any]]:
    mistakes = scores.find_mistakes(_MAX_MISTAKES)
    for mistake, pixels in zip(mistakes, examples.read_pixels([entry.image_index for entry in mistakes]), strict=True):
        overlay = None
        if grad_cam.is_available(predictor):
            is_member_used = member_mask[:, mistake.image_index]
            model = predictor if is_member_used.all() else predictor.members[int(is_member_used.argmax())]
            ((heat_map,),) = grad_cam.compute_heat_maps(model, pixels[None], [[mistake.class_id]])
            overlay = grad_cam.draw_overlay(pixels, heat_map) if heat_map.any() else None
        yield mistake._asdict() | {
            "path": examples.names[mistake.image_index],
            "missed": mistake.true_class is None and scores.labels[mistake.image_index, mistake.class_id] == 1,
            "image": grad_cam.enlarge_image(pixels),
            "overlay": overlay,
        }


def _encode_svg_uri(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _encode_jpeg_uri(image: Image.Image) -> str:
    image, buffer = image.copy(), io.BytesIO()
    image.thumbnail((2 * grad_cam.MIN_IMAGE_SIZE,) * 2)
    image.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
