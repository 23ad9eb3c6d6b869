"""The export for timm, against the tensors that timm itself saved."""

import dataclasses
import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

import densenet_slim
from densenet_slim import tasks
from densenet_slim.checkpoints import loading, training_set
from densenet_slim.data.identity import IdentitySet
from densenet_slim.export.formats import timm_directory
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.checkpoints.test_pytorch import FIXTURES, read_tensors
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.evaluation import make_run_fields, save_checkpoint

TRANSFORM = Transform((40, 32), 1, "stretch", 1, mean=(51, 102, 127.5), std=(255,) * 3)
TRAINED_ON = IdentitySet.from_hashes(np.arange(1, 4, dtype=np.uint64), np.zeros(0, np.uint64))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A run with the weights of timm.ckpt, and the directory of its export."""
    root, imported = tmp_path_factory.mktemp("timm"), loading.load_weights(FIXTURES / "timm.ckpt")
    training_set.write_training_set(str(root / "run"), TRAINED_ON)
    card = dataclasses.replace(
        imported.card,
        transform=TRANSFORM,
        task=tasks.create_task(("a", "b", "猫"), "multi", temperature=2.0, thresholds=(0.1, 0.2, 0.3)),
        run=make_run_fields(split_version=2),
        training_set_digest=training_set.compute_digest(TRAINED_ON),
    )
    save_checkpoint(run := dataclasses.replace(imported, card=card), root / "run")
    result = densenet_slim.export_model(checkpoint_path=root / "run", output_file=root / "timm/model.safetensors")
    assert result.max_logit_error < 1e-5 and 'image.convert("L").convert("RGB")' in result.summary
    return run, root / "timm"


def test_the_export_has_timms_tensors_and_config(exported):
    prefix, tensors = "state_dict/model_ema.module.", safetensors.numpy.load_file(exported[1] / "model.safetensors")
    expected = {k.removeprefix(prefix): v for k, v in read_tensors("timm.ckpt").items() if k.startswith(prefix)}
    assert {name for name in tensors if "num_batches_tracked" not in name} == expected.keys()
    assert all(np.array_equal(tensors[name], value) for name, value in expected.items())
    config = json.loads((exported[1] / "config.json").read_text())
    assert config["model_args"] == {"growth_rate": 4, "block_config": [2, 2], "in_chans": 3}
    assert (config["label_names"], config["output_scale"]) == (["a", "b", "猫"], [0.5] * 3)
    assert config["problem_type"] == "multi_label_classification"
    expected = {"input_size": [3, 40, 32], "crop_mode": "squash", "crop_pct": 1, "mean": [0.2, 0.4, 0.5]}
    assert {key: config["pretrained_cfg"][key] for key in expected} == expected


def test_the_export_loads_back_bit_for_bit(exported):
    run, loaded = exported[0], loading.load_checkpoint(exported[1])
    assert (loaded.compute_digest(), loaded.card) == (run.compute_digest(), dataclasses.replace(run.card, run=None))
    assert training_set.read_training_set(loaded.source, loaded.card).to_bytes() == TRAINED_ON.to_bytes()


def test_the_files_beside_a_replaced_model_are_not_believed(exported):
    directory = pathlib.Path(shutil.copytree(exported[1], "copy"))
    other_set = IdentitySet.from_hashes(np.arange(5, 9, dtype=np.uint64), np.zeros(0, np.uint64))
    (directory / "model.safetensors.trained_on").write_bytes(other_set.to_bytes())
    for name in ("model.safetensors.card.json", "config.json"):
        (directory / name).write_text((directory / name).read_text().replace('"a"', '"z"'))
    loaded = loading.load_checkpoint(directory)
    assert loaded.card.class_names[0] == "a"
    with pytest.raises(UserError, match="belongs to another model"):
        training_set.read_training_set(loaded.source, loaded.card)


@pytest.mark.parametrize(
    ("spec_changes", "transform_changes", "message"),
    [
        ({"stem": "small"}, {}, "the 'small' stem"),
        ({"stem_channels": 9}, {}, "9 stem channels"),
        ({"same_padding": True}, {}, "SAME padding"),
        ({"epsilon": 1e-3}, {}, "epsilon 0.001"),
        ({}, {"geometry": "pad"}, "the pad geometry"),
        ({}, {"interpolation": "legacy"}, "TensorFlow 1's resizing"),
    ],
)
def test_what_timm_cannot_express_is_refused_by_name(exported, tmp_path, spec_changes, transform_changes, message):
    run, path = exported[0], tmp_path / "model.safetensors"
    spec, transform = (
        dataclasses.replace(run.card.spec, **spec_changes),
        dataclasses.replace(TRANSFORM, **transform_changes),
    )
    run = dataclasses.replace(run, card=dataclasses.replace(run.card, spec=spec, transform=transform))
    with pytest.raises(UserError, match=f"timm cannot express {spec.name} with {message}"):
        timm_directory.write_and_verify_directory(path, path, run, None)


def test_the_export_keeps_another_programs_config_and_needs_timms_filename(exported):
    pathlib.Path("config.json").write_text("{}")
    with pytest.raises(UserError, match="config.json exists"):
        densenet_slim.export_model(checkpoint_path=exported[1], output_file="model.safetensors")
    with pytest.raises(UserError, match="DIRECTORY/model.safetensors"):
        densenet_slim.export_model(checkpoint_path=exported[1], output_file="other.safetensors")
