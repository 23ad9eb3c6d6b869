"""The manifest as a file, --label_pattern, and tables and arrays in memory."""

import pathlib
import random
import re
import shlex

import numpy as np
import pytest
from PIL import Image

import densenet_slim
from densenet_slim import UserError
from tests.helpers import layouts
from tests.helpers.data import decode_images, encode_image, make_noise, open_split
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.evaluation import make_image, make_model, read_csv, save_checkpoint, save_image
from tests.helpers.layouts import POOL, read_dataset, write_image, write_lines

ROOT = pathlib.Path("source")
LAYOUTS = {
    "nih": (layouts.write_nih, "source/Data_Entry_2017.csv", {}),
    "chexpert": (layouts.write_chexpert, "source", {"blank_labels": "negative"}),
    "isic": (layouts.write_isic, "source/ISIC_2019_Training_GroundTruth.csv", {}),
    "ham10000": (layouts.write_ham10000, "source/HAM10000_metadata.csv", {}),
    "rsna": (layouts.write_rsna, "source/stage_2_train_labels.csv", {}),
    "medmnist": (layouts.write_medmnist, "source.npz", {}),
    "tiny_imagenet": (layouts.write_tiny_imagenet, "source", {}),
    "roboflow": (layouts.write_roboflow, "source", {}),
    "kaggle": (layouts.write_kaggle, "source/train.csv", {}),
}
IMAGES = np.array([make_noise(seed) for seed in range(6)])


def describe_records(**flags):
    """Converts a source. Returns its task's name, and the split, group and labels by name of each content hash."""
    result = densenet_slim.convert_dataset(dataset_dir=f"data{len(list(pathlib.Path().glob('data*')))}", **flags)
    examples = {}
    for split in result.split_counts:
        dataset = open_split(result.dataset_dir, split)
        for content, group, label in zip(dataset.content_hashes, dataset.group_hashes, dataset.labels, strict=True):
            names = dataset.class_names
            examples[content] = (
                split,
                group,
                dict(zip(names, map(str, label), strict=True)) if label.ndim else names[label],
            )
    return dataset.task.name, examples


def assert_round_trip(capsys, source, **flags):
    """The manifest is converted with the flags that the converter printed for it."""
    expected = describe_records(source=source, **flags)
    densenet_slim.convert_dataset(source=source, manifest_file="output/manifest.csv", **flags)
    arguments = shlex.split(re.findall("To train on it, pass (.*)", capsys.readouterr().err)[-1])
    flags = dict(argument.removeprefix("--").split("=", 1) for argument in arguments)
    assert describe_records(source=flags.pop("dataset_dir"), **flags) == expected


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_manifest_of_a_published_layout_converts_like_its_source(name, capsys):
    write_layout, source, flags = LAYOUTS[name]
    write_layout(ROOT.absolute())
    assert_round_trip(capsys, source, **flags)


@pytest.mark.parametrize("seed", range(12))
def test_the_manifest_of_a_random_table_converts_like_its_source(seed, capsys):
    generator = random.Random(seed)
    names = generator.sample(["a", "b c", "b", "c", "x|y", "1", "02", "=1", "猫", "p;q", "-1", "group", "path"], 3)
    mode, header, draw_cells = [
        ("single", ["label"], lambda row: [names[row % 3]]),
        ("multi", [f"x{name}" for name in names], lambda row: generator.choices(["0", "1", "", "-1"], k=3)),
        ("multi", ["labels"], lambda row: [repr(names[row % 3 : row % 4 + 1])]),
        ("regression", ["age", "mass"], lambda row: [generator.randint(0, 1), generator.choice(["", 1e-7, -2.123456])]),
    ][seed % 4]
    groups = generator.choice([["7", "07", "7.0", "8", "9"], ["NA", "=x", "P 1", "b", "c"]])
    rows = [[f"{generator.choice(groups)}_{row}.png", *draw_cells(row)] for row in range(12)]
    write_lines(ROOT / "labels.csv", *(",".join(f'"{cell}"' for cell in row) for row in [["file", *header], *rows]))
    for path, *_ in rows:
        write_image(ROOT / path)
    flags = {"label_mode": mode, "label_columns": header, "group_pattern": generator.choice([None, "(.*)_"])}
    flags |= [{"label_separator": "none"}, {"blank_labels": "mask", "uncertain_labels": "mask"}, {}, {}][seed % 4]
    assert_round_trip(capsys, ROOT / "labels.csv", group_namespace=generator.choice([None, "north"]), **flags)


def test_an_edited_manifest_is_read_and_never_replaced():
    layouts.write_kaggle(ROOT)
    densenet_slim.convert_dataset(source=ROOT / "train.csv", manifest_file=(path := pathlib.Path("manifest.csv")))
    path.write_text(path.read_text().replace(",0,train,", ",healthy,test,"))
    assert sorted(set(read_dataset(path).values())) == [("test", "healthy"), (POOL, "1"), (POOL, "2")]
    with pytest.raises(UserError, match="modified since"):
        densenet_slim.convert_dataset(source=ROOT / "train.csv", manifest_file=path)


@pytest.mark.parametrize("source", ["source", "source/files.csv"])
def test_label_pattern_finds_the_class_in_the_path(source, capsys):
    names = [write_image(ROOT / name).name for name in ("cat.1.jpg", "cat.2.jpg", "dog.1.jpg", "logo.jpg")]
    if source.endswith(".csv"):
        write_lines(ROOT / "files.csv", "path,width", *(f"{name},8" for name in names))
    densenet_slim.convert_dataset(source=source, dataset_dir="data", label_pattern=r"(\w+)\.\d")
    assert read_dataset("data") == {name: (POOL, name[:3]) for name in names[:3]}
    assert "Excluded 1 rows that have no label" in capsys.readouterr().err
    for pattern, message in (("(", "not a regular expression"), ("bird", "matches no path")):
        with pytest.raises(UserError, match=message):
            densenet_slim.convert_dataset(source=source, dataset_dir="other", label_pattern=pattern)


def test_label_pattern_finds_a_measurement():
    for age in (4, 31.5, 70):
        write_image(ROOT / f"{age}_face.png")
    task_name, examples = describe_records(source=ROOT, label_pattern=r"([\d.]+)_", label_mode="regression")
    assert (task_name, sorted(row[2]["label"] for row in examples.values())) == ("regression", ["31.5", "4.0", "70.0"])


class DataFrame:
    """The part of pandas's interface that the API uses. A missing cell is NaN, which makes integers floats."""

    def __init__(self, rows):
        self.columns, self._rows = list(rows[0]), rows

    def to_dict(self, orient):
        assert orient == "records"
        return self._rows


@pytest.mark.parametrize("form", [list, iter, DataFrame, lambda rows: {key: [x[key] for x in rows] for key in rows[0]}])
def test_a_table_in_memory_converts_like_its_csv(form):
    rows = [{"path": write_image(ROOT / f"{x}.png"), "label": float(x % 2), "patient": x // 2} for x in range(7)]
    rows[-1]["label"] = float("nan")
    table = write_lines(
        pathlib.Path("x.csv"), "path,label,patient", *(f"source/{x}.png,{x % 2},{x // 2}" for x in range(6))
    )
    assert describe_records(source=form(rows)) == describe_records(source=table)


@pytest.mark.parametrize(
    "source",
    [
        (IMAGES, list("ababab")),
        (IMAGES.transpose(0, 3, 1, 2), np.array(list("ababab"), object)),
        (list(IMAGES), list("ababab")),
        (list(map(Image.fromarray, IMAGES)), list("ababab")),
        {"images": IMAGES, "labels": list("ababab")},
        [{"image": encode_image(image), "label": "ab"[index % 2]} for index, image in enumerate(IMAGES)],
    ],
    ids=["array", "channels_first", "arrays", "pil_images", "dictionary", "encoded_bytes"],
)
def test_images_in_memory_keep_their_pixels_and_labels(source):
    densenet_slim.convert_dataset(source=source, dataset_dir="data", validation_fraction=0)
    dataset = open_split("data")
    actual = {x.tobytes(): dataset.class_names[k] for x, k in zip(decode_images(dataset), dataset.labels, strict=True)}
    assert actual == {image.tobytes(): "ab"[index % 2] for index, image in enumerate(IMAGES)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "the data must be a path, rows"),
        ([], "no rows"),
        ((IMAGES, [0, 1]), "one for each label"),
        ((list(IMAGES), [0, 1]), "the data must be"),
        ([{"image": image, "labels": np.eye(3, dtype=int)[k % 3]} for k, image in enumerate(IMAGES)], "one column for"),
    ],
    ids=["number", "empty", "array_length", "list_length", "indicator_vectors"],
)
def test_invalid_data_in_memory_is_named(source, message):
    with pytest.raises(UserError, match=message):
        densenet_slim.convert_dataset(source=source, dataset_dir="data")


def test_arrays_in_memory_may_have_groups_and_splits():
    source = {
        "images": IMAGES,
        "labels": [0, 1] * 3,
        "group": [1, 1, 2, 2, 3, 3],
        "split": ["train"] * 4 + ["test"] * 2,
    }
    _, examples = describe_records(source=source, validation_fraction=0)
    groups = [row[:2] for row in examples.values()]
    assert sorted(split for split, _ in set(groups)) == ["test", "train", "train"] and len(groups) == 6


def test_audits_manifest_keeps_near_duplicates_in_one_group_and_split(tmp_path):
    textures = [Image.fromarray(make_noise(seed, (6, 6, 3))).resize((48, 48), Image.BICUBIC) for seed in range(12)]
    rows = [f"{x}.png,{'ab'[x % 2]},{'train' if x < 9 else 'test'},P{x}" for x in range(12)]
    rows += ["copy.jpg,a,test,Q1", "rescan.png,a,test,Q1"]
    images = {f"{x}.png": image for x, image in enumerate(textures)} | {"copy.jpg": textures[0].resize((40, 40))}
    for name, image in (images | {"rescan.png": make_image(0, 48)}).items():
        save_image(ROOT / name, image)
    table = write_lines(ROOT / "labels.csv", "path,label,split,patient", *rows)
    model = save_checkpoint(make_model(), tmp_path / "run")
    densenet_slim.audit_dataset(dataset_dir=table, checkpoint_path=model, audit_dir="audit")
    actual = {pathlib.Path(row["path"]).name: (row["split"], row["group"]) for row in read_csv("audit/manifest.csv")}
    expected = {f"{x}.png": ("train" if x < 9 else "test", f"P{x}") for x in range(12)}
    assert actual == expected | dict.fromkeys(["copy.jpg", "rescan.png"], ("train", "P0"))
    assert densenet_slim.convert_dataset(source="audit/manifest.csv", dataset_dir="data").split_counts["test"] == 3
