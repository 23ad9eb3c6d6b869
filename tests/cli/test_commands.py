"""The entry points as processes: help, usage and errors."""

import pathlib
import subprocess
import sys

import pytest
import tensorflow as tf

from densenet_slim.cli import app
from densenet_slim.cli.main import COMMANDS, import_command
from tests.helpers.training import make_images

ROOT = pathlib.Path(__file__).parent.parent.parent
SCRIPTS = {
    "convert": "download_and_convert_data.py",
    "train": "train_image_classifier.py",
    "eval": "eval_image_classifier.py",
    "export": "export_inference_graph.py",
    "classify": "classify_images.py",
}


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "as_module"), [(name, False) for name in SCRIPTS] + [(name, True) for name in COMMANDS]
)
def test_help_lists_every_flag_without_importing_tensorflow(name, as_module):
    entry_point = ["-m", "densenet_slim", name] if as_module else [SCRIPTS[name]]
    process = run_python("-X", "importtime", *entry_point, "--helpfull")
    help_text = process.stdout.replace("[no]", "")
    assert import_command(name).__doc__.strip() in help_text and "tensorflow" not in process.stderr
    assert all(f"  --{field.name}" in help_text for field in import_command(name).Options.list_fields())


def test_importing_the_api_does_not_import_tensorflow():
    process = run_python("-X", "importtime", "-c", "from densenet_slim import UserError, train_model")
    assert process.returncode == 0 and "tensorflow" not in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: densenet-slim convert|train|eval|compare|export|classify|audit|cache"),
        (["fit"], "usage: densenet-slim"),
        (["train", "photos"], "error: unexpected argument 'photos'"),
        (["train", "--batch_size=0"], "--batch_size must be at least 1"),
        (["train", "--num_epoch=1"], "Did you mean: num_epochs"),
        (["export", "--format=zip"], "frozen|saved_model|tflite|onnx"),
        (["eval", "--quantize"], "error: --quantize=True is not supported"),
    ],
)
def test_invalid_command_line_exits_with_its_cause(arguments, message):
    process = run_python("-m", "densenet_slim", *arguments)
    assert process.returncode == 1 and message in process.stderr and "Traceback" not in process.stderr


def test_tensorflow_error_is_reduced_to_its_cause():
    with pytest.raises(tf.errors.OpError) as caught:
        tf.function(lambda: tf.io.decode_png(tf.constant(b"text")), autograph=False)()
    assert app.extract_error_message(caught.value.message).startswith("Unknown image file format")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert --source=missing --dataset_dir={output}", "missing does not exist"),
        ("train --train_dir={output} --dataset_dir=missing", "missing does not exist; download_and_convert_data.py"),
        ("train --train_dir={output} --dataset_dir={data} --model_name=densenet12", "unknown model 'densenet12'"),
        ("train --train_dir={output} --dataset_dir={data} --preprocessing_name=vg", "unknown preprocessing 'vg'"),
        ("train --train_dir={output} --dataset_dir={data} --dataset_split_name=train+tes", "has no split 'tes'"),
        ("train --train_dir={output} --dataset_dir={data} --checkpoint_path=missing", "no checkpoint at"),
        ("train --train_dir={output} --dataset_dir={data}/../images --group_pattern=(", "--group_pattern"),
        ("eval --dataset_dir={data} --checkpoint_path={data}", "no checkpoint in"),
        ("eval --follow --checkpoint_path={output} --dataset_name=cifar1", "unknown data set 'cifar1'"),
        ("export --output_file={output} --checkpoint_path=missing", "no checkpoint at"),
        ("audit", "--dataset_dir is required"),
        ("compare {data} missing", "missing is neither an eval directory"),
    ],
)
def test_a_mistyped_input_is_reported_without_importing_tensorflow(arguments, message, color_records, tmp_path):
    arguments = [word.format(data=color_records, output=tmp_path / "output") for word in arguments.split()]
    process = run_python("-X", "importtime", "-m", "densenet_slim", *arguments)
    *imports, error = process.stderr.splitlines()
    assert process.returncode == 1 and error.startswith("error: ") and message in error
    assert not any(" tensorflow." in line for line in imports)
    assert not (tmp_path / "output").exists()


def test_conversion_does_not_import_tensorflow(tmp_path):
    flags = f"--source={make_images(tmp_path / 'images')}", f"--dataset_dir={tmp_path / 'records'}"
    process = run_python("-X", "importtime", SCRIPTS["convert"], *flags)
    assert process.returncode == 0 and " tensorflow." not in process.stderr
