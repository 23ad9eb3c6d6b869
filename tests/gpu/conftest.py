import os
import pathlib
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run_on_gpu():
    """Returns a function that runs a Python script, or a shell script, with the GPU visible, and returns its output."""
    devices = os.environ["TEST_GPU_DEVICES"]
    if not (
        devices
        and shutil.which("nvidia-smi")
        and b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    ):
        pytest.skip("needs an NVIDIA GPU")

    environment = os.environ | {"CUDA_VISIBLE_DEVICES": devices, "PYTHON": sys.executable}
    environment["XLA_FLAGS"] = os.environ["TEST_USER_XLA_FLAGS"]

    def run_script(*arguments, **flags):
        command = [*map(str, arguments), *(f"--{name}={value}" for name, value in flags.items())]
        process = subprocess.run(
            command if command[0].endswith(".sh") else [sys.executable, *command],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert process.returncode == 0, process.stdout[-3000:]
        return process.stdout

    return run_script
