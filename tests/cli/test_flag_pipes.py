"""A flag file that can be read only once survives the command's restart."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers.data import make_image_directories
from tests.helpers.training import ROOT


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/stdin"), reason="needs /dev/stdin")
def test_flags_from_a_pipe_apply(tmp_path):
    make_image_directories(tmp_path / "images", {"a": 3, "b": 3})
    command = [sys.executable, ROOT / "download_and_convert_data.py", "--source=images", "--dataset_dir=data"]
    environment = {key: x for key, x in os.environ.items() if key != "GLIBC_TUNABLES"} | {"XDG_CACHE_HOME": tmp_path}
    subprocess.run([*command, "--flagfile=/dev/stdin"], input=b"--seed=7\n", cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "data/dataset.json").read_text())["seed"] == 7
