"""The audit command, from image files to its result, CSV and page, with a tiny random network."""

import base64
import csv
import functools
import html.parser
import io
import pathlib

import numpy as np
import pytest
from PIL import Image

import densenet_slim
from densenet_slim.audit import embedding, findings
from densenet_slim.data import factory
from densenet_slim.utils.errors import UserError
from tests.audit.test_checks import make_textures
from tests.helpers.evaluation import isolated_directories, make_model, read_csv, save_checkpoint, save_image  # noqa: F401

RED, BLUE = "<script>red</script>", "=1+1"
HOSTILE_PATH = '"><img src=x onerror=alert(1)>.png'
TINTS = {RED: (1, 0.3, 0.3), BLUE: (0.3, 0.3, 1)}
audit_dataset = functools.partial(densenet_slim.audit_dataset, backend="tensorflow")  # compiles no kernel


class PageParser(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.pictures, self.text = set(), {}, ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            values = dict(attributes)
            self.pictures[values["alt"]] = base64.b64decode(values["src"].removeprefix("data:image/jpeg;base64,"))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(make_model(), tmp_path_factory.mktemp("run"))


def write_table(rows):
    with open("labels.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return "labels.csv"


def save_tinted_images(count):
    """Writes <index>.png, red for an even index and blue for an odd one, and returns their pixels."""
    images = [
        np.uint8(gray[..., None] * TINTS[BLUE if index % 2 else RED]) for index, gray in enumerate(make_textures(count))
    ]
    for index, pixels in enumerate(images):
        save_image(pathlib.Path(f"{index}.png"), pixels)
    return images


@pytest.mark.slow
def test_planted_faults_reach_the_result_the_csv_and_the_page(checkpoint):
    images = save_tinted_images(60)
    rows = [[f"{index}.png", BLUE if index % 2 else RED, "train"] for index in range(60)]
    rows[4][1] = BLUE
    save_image(pathlib.Path(HOSTILE_PATH), images[2][1:-1, 2:])
    save_image(pathlib.Path("equal.png"), images[7])
    save_image(pathlib.Path("green.png"), np.full((32, 32, 3), (0, 255, 0), np.uint8))
    rows += [[HOSTILE_PATH, RED, "test"], ["equal.png", RED, "train"], ["green.png", "rare", "test"]]
    table = write_table([["path", "label", "split"], *rows])
    result = audit_dataset(dataset_dir=table, checkpoint_path=checkpoint)

    sets = [
        ({image.path for image in each.images}, each.crosses_splits, each.has_conflicting_labels)
        for each in result.duplicate_sets
    ]
    assert sets == [({"2.png", HOSTILE_PATH}, True, False), ({"7.png", "equal.png"}, False, True)]
    assert {each.image.path: each.class_name for each in result.label_errors} == {"4.png": RED, "equal.png": BLUE}
    assert result.outliers[0].image.path == "green.png"
    assert len(result.notes) == 1 and result.notes[0].endswith(": rare.")

    written = {row["path"]: row for row in read_csv("audit_labels/audit.csv")}
    assert list(written) == [image.path for image in result.images] and len(written) == len(rows)
    assert (written["2.png"]["duplicate_of"], written["2.png"]["duplicate_split"]) == (HOSTILE_PATH, "test")
    assert written["equal.png"]["findings"] == "duplicate conflicting_labels label_error"
    assert written["equal.png"]["suggested_class"] == written["7.png"]["label"] == "'=1+1"
    assert written["green.png"]["label_error_probability"] == written["0.png"]["findings"] == ""

    page = PageParser(pathlib.Path("audit_labels/audit.html").read_text("utf-8"))
    assert "script" not in page.tags and RED in page.text and HOSTILE_PATH in page.text
    for path, expected in (("4.png", images[4]), (HOSTILE_PATH, images[2][1:-1, 2:])):
        assert np.abs(np.asarray(Image.open(io.BytesIO(page.pictures[path])), int) - expected).mean() < 3


def test_multi_label_table_with_the_flags_of_the_converter(checkpoint):
    save_tinted_images(60)
    rows = [[f"{index}.png", 1 - index % 2, index % 2, f"p{index // 2}"] for index in range(60)]
    rows[0][1], rows[2][2], rows[5][1] = 0, 1, -1
    table = write_table([["scan", "red", "blue", "who"], *rows])
    flags = {"path_column": "scan", "label_columns": ["red", "blue"], "group_column": "who"}
    result = audit_dataset(dataset_dir=table, checkpoint_path=checkpoint, max_report_findings=1, **flags)
    suggestions = {each.image.path: (each.action, each.class_name) for each in result.label_errors}
    assert suggestions == {"0.png": ("add", "red"), "2.png": ("remove", "blue")}
    assert "the first 1 of 2" in pathlib.Path(result.audit_dir, "audit.html").read_text("utf-8")


def test_tiny_gray_set_says_what_was_not_checked(checkpoint):
    for index, (name, pixels) in enumerate(zip("ab", make_textures(2), strict=True)):
        save_image(pathlib.Path(f"photos/{name}/{index}.png"), pixels)
    result = audit_dataset(dataset_dir="photos", checkpoint_path=checkpoint)
    assert [note.split(":")[0] for note in result.notes] == ["Labels were not checked", "Outliers were not checked"]
    assert not (result.duplicate_sets or result.label_errors or result.outliers)
    assert tuple(read_csv("audit_photos/audit.csv")[0]) == findings.CSV_COLUMNS


def test_outputs_replace_only_unmodified_outputs(checkpoint):
    for name, pixels in zip("ab", make_textures(2), strict=True):
        save_image(pathlib.Path(f"photos/{name}/0.png"), pixels)
    flags = {"dataset_dir": "photos", "checkpoint_path": checkpoint}
    with pytest.raises(UserError, match="is inside the input"):
        audit_dataset(audit_dir="photos/review", **flags)
    for _ in range(2):
        audit_dataset(audit_dir="review", **flags)
    pathlib.Path("review/audit.csv").write_text("edited")
    with pytest.raises(UserError, match="was modified since"):
        audit_dataset(audit_dir="review", **flags)
    assert pathlib.Path("review/audit.csv").read_text() == "edited"


def test_invalid_inputs_are_named(checkpoint):
    pathlib.Path("model.onnx").touch()
    pathlib.Path("photos").mkdir()
    with pytest.raises(UserError, match="model.onnx is an export"):
        audit_dataset(dataset_dir="photos", checkpoint_path="model.onnx")
    with pytest.raises(UserError, match="--dataset_dir is required"):
        audit_dataset(checkpoint_path=checkpoint)
    save_image(pathlib.Path("photos/a/0.png"), make_textures(1)[0])
    with pytest.raises(UserError, match="needs at least two class"):
        audit_dataset(dataset_dir="photos", checkpoint_path=checkpoint)


@pytest.mark.parametrize(("side", "keep_size", "expected"), [(160, False, 160), (161, False, 224), (160, True, 224)])
def test_small_images_reduce_the_input_size(side, keep_size, expected):
    save_image(pathlib.Path("photos/a/0.png"), np.zeros((8, side), np.uint8))
    save_image(pathlib.Path("photos/b/0.png"), np.zeros((8, 8), np.uint8))
    splits = [factory.get_dataset(None, "train", "photos")]
    assert embedding.adapt_transform(make_model(size=224), splits, keep_size).card.transform.size == expected
