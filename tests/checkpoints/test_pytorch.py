"""PyTorch's files, against the logits that each library computed in tests/fixtures/pytorch/generate.py."""

import json
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_slim.checkpoints import loading
from densenet_slim.checkpoints.importers import pytorch_file, state_dict, timm_weights
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import ROOT, save_image
from tests.helpers.evaluation import isolated_directories as isolated_directories

FIXTURES = ROOT / "tests/fixtures/pytorch"
EXPECTED = dict(np.load(FIXTURES / "expected.npz"))


def load_checkpoint(path, **options):
    return loading.load_checkpoint(path, LoadOptions(image_size=32, **options), needs_task=False)


def compute_logits(checkpoint):
    return create_predictor(checkpoint).compute_logits(EXPECTED["pixels"][..., : checkpoint.card.transform.channels])


def read_tensors(filename):
    with pytorch_file.open_pytorch_file(str(FIXTURES / filename)) as (tensors, _):
        return {name: np.asarray(tensor).copy() for name, tensor in tensors.items()}


def save_renamed(renamings, **added):
    """Saves torchvision.pth's tensors and `added` as safetensors, with each (old, new) text replaced in their names."""
    tensors = read_tensors("torchvision.pth")
    for old, new in renamings:
        tensors = {name.replace(old, new): value for name, value in tensors.items()}
    safetensors.numpy.save_file(
        tensors | {k: np.ones(shape, np.float32) for k, shape in added.items()}, "w.safetensors"
    )
    return "w.safetensors"


def rewrite_pickle(edit, filename="torchvision.pth", path="edited.pth"):
    """Copies a fixture to `path` with `edit` applied to its pickle's bytes."""
    with zipfile.ZipFile(FIXTURES / filename) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, edit(source.read(name)) if name.endswith("data.pkl") else source.read(name))
    return path


@pytest.mark.parametrize(
    "filename",
    ["torchvision.pth", "legacy.pth.tar", "module.pt", "timm.ckpt", "monai.bin", "gpleiss.dat", "kuangliu.pth"],
)
def test_each_naming_gives_its_librarys_logits(filename, capsys):
    assert np.ptp(EXPECTED[filename], 0).max() > 0.005
    np.testing.assert_allclose(compute_logits(load_checkpoint(FIXTURES / filename)), EXPECTED[filename], atol=1e-4)
    assert f"Assuming that {FIXTURES / filename} expects 32 pixels" in capsys.readouterr().err


def test_an_ema_copy_is_preferred_and_named(capsys):
    assert load_checkpoint(FIXTURES / "timm.ckpt").averaged
    assert "using 'state_dict/model_ema.module.features.'" in capsys.readouterr().err
    raw = load_checkpoint(FIXTURES / "timm.ckpt", moving_average_decay=0)
    np.testing.assert_allclose(compute_logits(raw), EXPECTED["timm.ckpt without EMA"], atol=1e-4)


def test_torchxrayvision_has_its_scale_names_and_thresholds_without_untrained_outputs():
    checkpoint, kept = load_checkpoint(FIXTURES / "torchxrayvision.pt"), [0, 1, 17]
    np.testing.assert_allclose(compute_logits(checkpoint), EXPECTED["torchxrayvision.pt"][:, kept], atol=1e-4)
    assert list(checkpoint.card.class_names) == list(EXPECTED["xray_names"][kept])
    assert (checkpoint.declares_task, checkpoint.card.task.name) == (True, "multi")
    assert checkpoint.card.task.thresholds == (0.25, 0.75, 0.5)


def test_torchxrayvision_is_recognized_by_its_shape_or_its_published_name():
    tensors = {name: value for name, value in read_tensors("torchxrayvision.pt").items() if name != "op_threshs"}
    safetensors.numpy.save_file(tensors, "w.safetensors")
    checkpoint = load_checkpoint("w.safetensors")
    np.testing.assert_allclose(compute_logits(checkpoint), EXPECTED["torchxrayvision.pt"], atol=1e-4)
    assert list(checkpoint.card.class_names) == list(EXPECTED["xray_names"]) and not checkpoint.declares_task
    path = "kaggle-densenet121-d121-tw-lr001-rot45-tr15-sc15-seed0-best.pt"
    rewrite_pickle(lambda data: data.replace(b"op_threshs", b"pos_weight"), "torchxrayvision.pt", path)
    assert loading.load_checkpoint(path).card.class_names == ("Pneumonia", "Lung Opacity")


def test_an_activation_is_declared_or_required_and_never_guessed():
    with pytest.raises(UserError, match="--label_mode=multi"):
        loading.load_checkpoint(FIXTURES / "legacy.pth.tar")
    pathlib.Path("names.txt").write_text("a\nb\nc\n")
    for filename, label_mode in (("legacy.pth.tar", "multi"), ("module.pt", None)):
        card = loading.load_checkpoint(
            FIXTURES / filename, LoadOptions(label_mode=label_mode, class_names_file="names.txt")
        ).card
        assert (card.task.activation, card.class_names) == ("sigmoid", ("a", "b", "c"))


@pytest.mark.parametrize(
    "renamings",
    [
        [("features.", "net.encoder."), ("classifier.", "net.head.1.")],
        [("features.", "features_")],  # timm's features_only
        [("features.", "0."), ("classifier", "4")],
        [
            ("conv0", "0"),
            ("norm0", "1"),
            ("denseblock1", "4"),
            ("transition1", "5"),
            ("denseblock2", "6"),
            ("norm5", "11"),
        ],
    ],
)
def test_the_network_is_found_under_any_prefix(renamings):
    expected = load_checkpoint(FIXTURES / "torchvision.pth").compute_digest()
    assert load_checkpoint(save_renamed(renamings, **{"loss_fn.weight": 3})).compute_digest() == expected


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"fc.weight": (2, 3)}, "not one linear layer"),
        ({"pool.p": 1}, "pool.p"),
        ({"classifier.weight": (3, 32)}, "32 inputs, not the 16 pooled"),
    ],
)
def test_a_backbone_under_another_head_can_only_be_fine_tuned(added, message):
    with pytest.raises(UserError, match=f"can only be fine-tuned: .*{message}"):
        load_checkpoint(save_renamed([], **added))
    weights, expected = loading.load_weights("w.safetensors").weights, load_checkpoint(FIXTURES / "module.pt").weights
    assert weights.keys() == {name for name in expected if "/logits/" not in name}
    assert all(np.array_equal(value, expected[name]) for name, value in weights.items())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"Sigmoid", b"Softmin", "can only be fine-tuned: its head has a 'Softmin'"),
        (b"ReLU", b"SiLU", "another architecture.*SiLU"),
        (b"MaxPool2d", b"AvgPool2d", "another architecture.*pool0"),
        (b"denselayer1", b"resnetlayer", "holds no DenseNet"),
        (b"norm5", b"attn5", "another architecture.*attn5"),
    ],
)
def test_other_modules_are_refused_by_name(old, new, message):
    with pytest.raises(UserError, match=message):
        load_checkpoint(rewrite_pickle(lambda data: data.replace(old, new), "module.pt"))


def test_only_timms_config_applies_to_a_pytorch_file(capsys):
    shutil.copy(FIXTURES / "torchvision.pth", "w.pth")
    preprocessing = {"mean": [0.5] * 3, "std": [0.25] * 3, "input_size": [3, 64, 48]}
    pathlib.Path("config.json").write_text(json.dumps({"pretrained_cfg": preprocessing}))
    transform = loading.load_weights("w.pth").card.transform
    assert (transform.size, transform.mean, capsys.readouterr().err) == ((64, 48), (127.5,) * 3, "")
    pathlib.Path("config.json").write_text(json.dumps(preprocessing))
    assert loading.load_weights("w.pth").card.transform.size == 224


def test_a_pickle_runs_no_code():
    class MarkerWriter:
        def __reduce__(self):
            return os.mkdir, ("marker",)

    payload = pickle.dumps(MarkerWriter(), 2)[:-1] + pickle.POP
    assert load_checkpoint(rewrite_pickle(lambda data: payload + data)).card.num_classes == 3
    pathlib.Path("bare.pth").write_bytes(pickle.dumps(MarkerWriter()))
    with pytest.raises(UserError, match="torch.save did not write it"):
        load_checkpoint("bare.pth")
    assert not os.path.exists("marker")
    assert pickle.loads(payload + b"N.") is None and os.path.exists("marker")


@pytest.mark.parametrize("filename", ["torchvision.pth", "legacy.pth.tar"])
@pytest.mark.parametrize("size", [40, 5000, -1])
def test_a_truncated_file_is_refused(filename, size):
    pathlib.Path("w.ckpt").write_bytes((FIXTURES / filename).read_bytes()[:size])
    with pytest.raises(UserError, match="truncated"):
        load_checkpoint("w.ckpt")


@pytest.mark.parametrize(
    ("module", "limit"),
    [(pytorch_file, f"MAX_{name}") for name in ("PICKLE_BYTES", "DIRECTORY_BYTES", "STORAGE_BYTES", "STEPS")]
    + [(state_dict, f"MAX_{name}") for name in ("TENSORS", "NETWORKS", "VALUES")],
)
def test_each_size_limit_is_enforced(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(UserError, match="the limit of"):
        load_checkpoint(FIXTURES / "timm.ckpt")


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02})" + b"q\x00h\x00\x86" * 200 + b"Ns.",  # a key whose hash would take 2**200 steps
        b"\x80\x02Nr\xff\xff\xff\x7f.",  # a memo index for which pickle would allocate 32 GB
        b"\x80\x02]q\x00h\x00a.",  # a list that contains itself
        b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"),  # an exabyte of bytes
    ],
    ids=["hash", "memo", "cycle", "bytes"],
)
def test_a_pickle_cannot_exhaust_time_or_memory(data):
    with pytest.raises(UserError, match="holds no DenseNet|not a readable"):
        load_checkpoint(rewrite_pickle(lambda _: data))


def test_a_tensor_cannot_read_outside_its_storage():
    with pytest.raises(UserError, match=r"shape \[8, 3, 7, 7\] is empty or exceeds its storage"):
        load_checkpoint(rewrite_pickle(lambda data: data.replace(b"QK\x00(", b"QK\x01(", 1)))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 29_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_corrupt_file_loads_or_raises_a_one_line_user_error(edits):
    data = bytearray((FIXTURES / "legacy.pth.tar").read_bytes())
    for index, value in edits:
        data[index] = value
    pathlib.Path("w.pth").write_bytes(data)
    try:
        assert timm_weights.import_pytorch_file("w.pth", True).weights
    except UserError as error:
        assert "\n" not in str(error)


def test_classify_imports_neither_tensorflow_nor_pytorch(tmp_path):
    compute_logits(load_checkpoint(FIXTURES / "module.pt"))  # caches the topology and the kernels
    image = save_image(tmp_path / "image.png", EXPECTED["pixels"][0])
    command = [sys.executable, "-X", "importtime", ROOT / "classify_images.py", image, "--output_format=jsonl"]
    result = subprocess.run([*command, f"--checkpoint_path={FIXTURES / 'module.pt'}"], capture_output=True, text=True)
    assert result.returncode == 0 and "predictions" in json.loads(result.stdout)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"tensorflow", "torch"}
