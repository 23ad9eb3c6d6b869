"""Synthetic models and data for the tests of eval, classify and the importers."""

import csv
import dataclasses
import functools
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from densenet_slim import tasks
from densenet_slim.checkpoints import loading, storage, training_set
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data.conversion.converter import convert_dataset
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.settings import ConvertOptions
from densenet_slim.nets import functional
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.helpers.caches import create_cache

ROOT = pathlib.Path(__file__).resolve().parent.parent.parent
SHARED = ROOT.parent / "shared" / "data"
SPEC = DenseNetSpec("tiny", (1, 1), 4, 8, "small")
SIZE = 16
NAMES = ("<b>x</b>", "=1+1", "$x^$ 猫", "_d", "e", "f", "g")


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    """Keeps a test's files out of the user's cache and the checkout. It applies to each module that imports it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(create_cache(tmp_path / "cache")))
    monkeypatch.chdir(tmp_path)


def make_random_values(name, shape, random):
    """Values that keep activations near 1 and make every variable matter."""
    if len(shape) > 1:
        return (random.standard_normal(shape, np.float32) * (2 / np.prod(shape[:-1])) ** 0.5).astype(np.float32)
    if name.endswith(("gamma", "variance")):
        return random.uniform(0.6, 1.3, shape).astype(np.float32)
    return random.normal(0, 0.1, shape).astype(np.float32)


def make_card(spec, transform, names, multi_label=False, label_mode=None, **fields):
    """`fields` are those of the card and of its task."""
    card_fields = {name: fields.pop(name) for name in list(fields) if name in ModelCard.__dataclass_fields__}
    if card_fields.get("run"):
        card_fields.setdefault("training_set_digest", None)
    task = tasks.create_task(names, "multi" if multi_label else label_mode, **fields)
    return ModelCard(spec, transform, task, **card_fields)


def replace_task(card, **fields):
    return dataclasses.replace(card, task=dataclasses.replace(card.task, **fields))


def make_model(names=NAMES, seed=0, size=SIZE, **card):
    random = np.random.default_rng(seed)
    shapes, _ = functional.describe_network(SPEC, len(names), size, 3)
    weights = {name: make_random_values(name, shape, random) for name, shape in shapes.items()}
    return LoadedCheckpoint(make_card(SPEC, Transform(size, crop_fraction=1), names, **card), weights, "synthetic")


def save_checkpoint(model, directory, step=10, extra=None):
    return storage.write_checkpoint(str(directory), step, model.weights | (extra or {}), model.card, keep=5)


def make_run_fields(dataset="folder train", **settings):
    """The `run` of a model card, for a run of format version 1 unless `settings` has `split_version`."""
    settings = {"dataset": dataset, "fingerprint": "0", "examples": 0, "split_version": 1} | settings
    return {"settings": settings, "progress": {"stopped_early": False, "is_finished": True}}


def save_run(model, directory, dataset):
    """Saves `model` as a run that trained on the split `dataset`."""
    trained_on = IdentitySet.from_hashes(dataset.content_hashes, dataset.group_hashes)
    training_set.write_training_set(str(directory), trained_on)
    run = make_run_fields(f"{dataset.name} {dataset.split}", split_version=2)
    card = dataclasses.replace(model.card, run=run, training_set_digest=training_set.compute_digest(trained_on))
    return save_checkpoint(dataclasses.replace(model, card=card), directory)


def compute_unfolded_logits(model, inputs):
    """From the unfolded network."""

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        logits = functional.apply(model.card.spec, model.weights, tf.constant(inputs), functional.Mode()).logits
        return session.run(logits)


def compute_reference_logits(model, pixels):
    transform = model.card.transform
    return compute_unfolded_logits(model, ((np.array(pixels) - transform.mean) / transform.std).astype(np.float32))


def make_image(seed, size=SIZE):
    """Smooth patches of color, which a random network tells apart better than noise."""
    corners = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    return np.asarray(Image.fromarray(corners).resize((size, size), Image.Resampling.BILINEAR))


def save_image(path, pixels, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(path, **settings)
    return str(path)


def make_data(directory, counts, names=NAMES):
    """Converts `counts[split]` images, cycling through `names`. Returns the data's directory, and each file's
    split, class and pixels by its base name."""
    true_labels, rows = {}, [("path", "label", "split")]
    for split, count in counts.items():
        for index in range(count):
            name, label, pixels = f"{split}{index}.png", index % len(names), make_image(len(true_labels))
            true_labels[name] = (split, label, pixels)
            rows.append((save_image(directory / "images" / name, pixels), names[label], split))
    return convert_rows(directory, rows), true_labels


def convert_rows(directory, rows):
    with open(directory / "labels.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    convert_dataset(
        ConvertOptions(dataset_dir=directory / "data", source=str(directory / "labels.csv"), validation_fraction=0)
    )
    return str(directory / "data")


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def load_imagenet_sample():
    """Paths of the sample photos, and timm's stored logits for them."""
    if not (SHARED / "imagenet-sample").is_dir():
        pytest.skip("needs the ImageNet photos in ../shared/data")
    stored = np.load(SHARED / "imagenet-sample-logits.npz")
    return [str(SHARED / "imagenet-sample" / name) for name in stored["files"]], stored


@functools.cache
def load_pretrained(tag):
    try:
        return loading.load_checkpoint(f"hf:timm/densenet121.{tag}", LoadOptions())
    except UserError as error:
        if "cannot fetch" in str(error):
            pytest.skip(str(error))
        raise
