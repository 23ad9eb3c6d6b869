"""The HTML report."""

import base64
import dataclasses
import html.parser
import json
import types
from xml.etree import ElementTree

import numpy as np
import pytest

from densenet_slim.checkpoints.class_mapping import get_default_class_names
from densenet_slim.evaluation import evaluator, summaries
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.evaluation.report import rendering
from densenet_slim.inference.predictor import Predictor
from densenet_slim.tasks.scoring.statistics import Units
from densenet_slim.transforms.transform import Transform
from tests.helpers.evaluation import NAMES, SPEC, make_card, make_data, make_image, make_model, save_checkpoint
from tests.helpers.evaluation import isolated_directories as isolated_directories


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def find_images(self, alt):
        return [attributes["src"] for _, attributes in self.tags if attributes.get("alt") == alt]

    def get_chart_texts(self, alt):
        (uri,) = self.find_images(alt)
        svg = ElementTree.fromstring(base64.b64decode(uri.partition(",")[2]))
        return [element.text for element in svg.findall(".//{*}text")]


def render_page(names, labels, logits):
    """The page for a model without feature maps, as an export is."""
    card = make_card(SPEC, Transform(16), names)
    actual = card.task.collect_scores(labels, [logits])
    predictor = Predictor(card, "m.onnx", None)
    results, rows = summaries.summarize_scores(actual, Units(np.zeros(len(labels))))
    results |= dict.fromkeys(["dataset", "split", "compute_precision", "excluded_count", "overlap_checked", "groups"])
    results |= dict.fromkeys(["thresholds_fitted_on_data", "thresholds_cross_fitted", "out_of_fold_count", "subgroups"])
    results |= summaries.describe_model(predictor) | {"classes": rows, "warnings": [], "thresholds_per_image": False}
    examples = types.SimpleNamespace(
        names=['ward 3/"><i>\x1b\udcff.png'] * len(labels),
        read_pixels=lambda indices: np.array([make_image(n) for n in indices]),
    )
    return rendering.render_report(results, actual, examples, predictor, np.ones((1, len(labels)), bool))


@pytest.mark.slow
def test_the_report_is_complete_and_keeps_names_as_text(tmp_path):
    save_checkpoint(make_model(), tmp_path / "run/best")
    rows = [{"step": step, "loss": 1 / step, "learning_rate": 0.1, "validation_accuracy": 0.5} for step in (5, 10)]
    (tmp_path / "run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = EvalOptions(
        checkpoint_path="run/best",
        dataset_dir=make_data(tmp_path, {"train": 7, "test": 14})[0],
        dataset_name=None,
        dataset_split_name="all",
        eval_dir="out",
    )
    evaluator.evaluate_model(options)
    page = ParsedPage((tmp_path / "out/report.html").read_text("utf-8"))
    assert set(NAMES) <= set(page.texts) and set(NAMES) <= set(page.get_chart_texts("Confusion matrix"))
    assert {"Training loss", "Validation accuracy", "Learning rate"} <= set(page.get_chart_texts("Training curves"))
    assert len(page.find_images("The image")) == len(page.find_images("Its heat map")) == 12
    assert sum(int(text) for text in page.get_chart_texts("Confusion matrix") if text.isdigit()) == 21
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)
    evaluator.evaluate_model(dataclasses.replace(options, report=False))
    assert not (tmp_path / "out/report.html").exists()


def test_a_thousand_classes_show_the_most_confused():
    labels, names = np.arange(3000) % 1000, get_default_class_names(1000)
    predicted = np.where(labels == 999, 998, np.where(np.arange(3000) < 500, labels + 1, labels))
    source = render_page(names, labels, np.eye(1000, dtype=np.float32)[predicted])
    page = ParsedPage(source)
    shown = page.get_chart_texts("Confusion matrix")
    assert shown.count("ear, spike, capitulum") == 2 and len(shown) < 100
    assert "The 20 most confused of 1,000 classes" in source and len(source.encode()) < 1_000_000
    assert "not an export" in source and not page.find_images("Its heat map")
    assert 'ward 3/"><i>\\x1b\\udcff.png' in page.texts and "i" not in {tag for tag, _ in page.tags}


@pytest.mark.filterwarnings("error")
def test_one_image_and_no_mistakes():
    assert "The model made none" in render_page(("a", "b"), np.array([1]), np.array([[0.0, 1.0]]))


def test_history_survives_a_resumed_run_and_a_half_written_line(tmp_path):
    lines = ['{"step": 1, "loss": 3}', '{"step": 2, "loss": 9}', '{"step": 2, "loss": 2, "validation_auroc": null}']
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, "[]", '{"step": 3, "lo']))
    assert rendering.read_history(str(tmp_path / "model.ckpt-2")) == [{"step": 1, "loss": 3}, {"step": 2, "loss": 2}]


def test_a_class_with_f1_zero_and_no_images_is_listed_first():
    page = ParsedPage(render_page(("a", "b", "c"), np.array([0, 0, 1]), np.eye(3, dtype=np.float32)[[0, 2, 1]]))
    table = page.texts[page.texts.index("Classes") :]
    assert [text for text in table if text in ("a", "b", "c")] == ["c", "a", "b"]


def test_an_empty_heat_map_is_replaced_by_its_reason(tmp_path):
    model = make_model()
    model.weights["tiny/logits/weights"] = -np.abs(model.weights["tiny/logits/weights"])
    save_checkpoint(model, tmp_path / "run")
    evaluator.evaluate_model(
        EvalOptions(checkpoint_path="run", dataset_dir=make_data(tmp_path, {"test": 7})[0], eval_dir="out")
    )
    source = (tmp_path / "out/report.html").read_text("utf-8")
    page = ParsedPage(source)
    assert source.count("No region raises") == len(page.find_images("The image")) > 0
    assert not page.find_images("Its heat map") and "not an export" not in source
