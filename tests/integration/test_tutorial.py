"""Runs the commands of docs/tutorial.md, with small stand-ins for the repositories that it clones."""

import json
import pathlib
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest

from densenet_slim.cli import classify, evaluate, export, train
from tests.helpers.data import encode_image, write_file
from tests.helpers.evaluation import ROOT, read_csv
from tests.helpers.evaluation import isolated_directories as isolated_directories

WEIGHTS = ROOT / "tests/fixtures/pytorch/legacy.pth.tar"  # a tiny DenseNet with three outputs
_, PHOTOS_SECTION, RADIOGRAPHS_SECTION = re.split(
    r"\n## (?:Photos|Radiographs)\n", (ROOT / "docs/tutorial.md").read_text("utf-8")
)
COMMANDS = {"train": train, "eval": evaluate, "classify": classify, "export": export}


def run_command(line):
    """Runs a `densenet-slim` command line in this process."""
    _, name, *arguments = shlex.split(line)
    flags = (argument.removeprefix("--").partition("=") for argument in arguments if argument.startswith("--"))
    speed_flags = {"backend": "tensorflow"} if name == "train" else {}  # which compiles no training kernel
    options = COMMANDS[name].Options(**{key: value or True for key, _, value in flags} | speed_flags)
    run = train.run if name == "train" else COMMANDS[name].main  # train.main configures TensorFlow's threads
    run(options, *(argument for argument in arguments if not argument.startswith("--")))


def run_section(section):
    """Runs the code blocks of `section`, except `git clone`, and returns the variables of its Python code."""
    variables = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", section.replace("\\\n", ""), re.DOTALL):
        if language == "python":
            exec(code, variables)
        elif language == "sh" and code.startswith("densenet-slim"):
            for line in code.splitlines():
                run_command(line)
        elif language == "sh":
            subprocess.run(["bash", "-ec", re.sub(r"(?m)^git clone .*", "", code)], check=True)
    return variables


def write_image(path, seed, brightness):
    """Writes noise with `brightness` added to each channel."""
    pixels = np.random.default_rng(seed).integers(0, 32, (16, 16, 3)) + brightness
    write_file(path, encode_image(pixels.astype(np.uint8), "PNG"))


@pytest.mark.slow
def test_photos_become_a_served_model(capsys):
    root, class_names = pathlib.Path("food_mnist"), ["apple_pie", "baklava", "bibimbap"]
    for split_index, split in enumerate(["train", "test"]):
        rows = [(label, f"{name}/{split}{index}") for label, name in enumerate(class_names) for index in range(6)]
        for index, (label, name) in enumerate(rows):
            write_image(root / f"images/{name}.jpg", [split_index, index], 200 * np.eye(3)[label])
        write_file(root / f"meta/{split}.txt", "".join(f"{name}\n" for _, name in rows).encode())

    variables = run_section(PHOTOS_SECTION.replace("hf:timm/densenet121.tv_in1k", str(WEIGHTS)))

    metrics = json.loads(pathlib.Path("run/eval_test/metrics.json").read_text())
    assert (metrics["count"], metrics["accuracy"]) == (18, 1)
    assert pathlib.Path("run/eval_test/report.html").exists()
    assert variables["label"].tolist() == ["bibimbap"]
    assert f"{variables['probabilities'].max():.1%}  bibimbap" in capsys.readouterr().out


@pytest.mark.slow
def test_radiographs_get_an_operating_point():
    root, lines = pathlib.Path("course/AI for Medical Diagnosis/Week 1/nih"), []
    for index in range(100):
        effusion, infiltration = index % 2, index // 2 % 2
        write_image(root / f"images-small/{index:03}.png", index, [200 * effusion, 200 * infiltration, 0])
        lines.append(f"{index:03}.png,{index % 3 == 0:d},{index % 5 == 0:d},{effusion},{infiltration},{index // 2}\n")
    header = "Image,Atelectasis,Cardiomegaly,Effusion,Infiltration,PatientId\n"
    (root / "train-small.csv").write_text(header + "".join(lines))
    test_list = "".join(f"{index:03}.png 0 0\n" for index in range(90))
    write_file(pathlib.Path("CheXNet/ChestX-ray14/labels/test_list.txt"), test_list.encode())
    shutil.copy(WEIGHTS, "CheXNet/model.pth.tar")

    run_section(re.sub(r"(?s)(Cardiomegaly Effusion) Infiltration .*?Hernia", r"\1", RADIOGRAPHS_SECTION, count=1))

    published = json.loads(pathlib.Path("published/metrics.json").read_text())
    assert (published["count"], published["groups"]["count"], published["label_mode"]) == (90, 45, "multi")
    metrics = json.loads(pathlib.Path("chest/eval_validation/metrics.json").read_text())
    assert metrics["thresholds_cross_fitted"] and 0 < metrics["count"] == 90 - metrics["excluded_count"] < 90
    rows = read_csv("chest/eval_validation/classes.csv")
    assert [row["label"] for row in rows] == ["Effusion", "Infiltration"]
    assert all(float(row["sensitivity"]) > 0.7 and float(row["specificity"]) > 0.9 for row in rows)
