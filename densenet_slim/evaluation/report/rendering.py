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

from densenet_slim.checkpoints import example_sheet, storage
from densenet_slim.evaluation.examples import Examples
from densenet_slim.evaluation.report import curves
from densenet_slim.inference import grad_cam
from densenet_slim.inference.predictor import Predictor
from densenet_slim.tasks.base import Scores
from densenet_slim.utils import files, templates
from densenet_slim.utils.image_size import format_image_size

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
    task, titles = scores.task, scores.task.list_headline_metrics()
    classes = [row for row in results["classes"] if row["support"] or row.get("predicted") or row.get("negatives")]
    metric = (results["run_settings"] or {}).get("selection_metric", "loss")
    history = {"": read_history(predictor.source)} if results["step"] else {}
    sheet = example_sheet.read_sheet(_get_train_dir(predictor.source)) if results["step"] else None
    return render_template(
        "report.html",
        image_size=format_image_size(predictor.card.transform.size),
        results=results,
        task=task,
        titles=titles,
        sections=task.create_sections(scores, results),
        curves=curves.plot_curves(history, [next(iter(task.selection_metrics)), metric], results["step"]),
        sheet=base64.b64encode(sheet).decode() if sheet else None,
        classes=sorted(classes, key=lambda row: (row.get("f1") is None, row.get("f1") or 0, -row["support"])),
        has_heat_maps=grad_cam.is_available(predictor),
        mistakes=list(_describe_mistakes(scores, examples, predictor, member_mask)),
    )


def _get_train_dir(prefix: str) -> str:
    return os.path.dirname(prefix).removesuffix(os.sep + storage.BEST_DIRECTORY)


def read_history(prefix: str) -> list[dict[str, Any]]:
    """Returns the numeric fields of the metrics.jsonl of the checkpoint `prefix`, one row per step.

    Where a resumed run repeated a step, the later values take precedence.
    """
    path = os.path.join(_get_train_dir(prefix), "metrics.jsonl")
    rows: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for line in files.read_bytes(path).splitlines() if tf.io.gfile.exists(path) else ():
        try:
            row = {name: value for name, value in json.loads(line).items() if isinstance(value, int | float)}
            rows[int(row["step"])] |= row
        except (ValueError, KeyError, AttributeError, OverflowError):
            continue  # for example, a partially written line
    return [rows[step] for step in sorted(rows)]


def _describe_mistakes(
    scores: Scores, examples: Examples, predictor: Predictor, member_mask: np.ndarray
) -> Iterator[dict[str, Any]]:
    mistakes = scores.task.find_mistakes(scores, _MAX_MISTAKES)
    for mistake, pixels in zip(mistakes, examples.read_pixels([entry.image_index for entry in mistakes]), strict=True):
        overlay = None
        if grad_cam.is_available(predictor):
            is_member_used = member_mask[:, mistake.image_index]
            model = predictor if is_member_used.all() else predictor.members[int(is_member_used.argmax())]
            assert model.compute_features
            ((heat_map,),) = grad_cam.compute_heat_maps(
                model, model.compute_features(pixels[None]), [[mistake.class_id]]
            )
            overlay = grad_cam.draw_overlay(pixels, heat_map) if heat_map.any() else None
        yield mistake._asdict() | {
            "path": examples.names[mistake.image_index],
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
