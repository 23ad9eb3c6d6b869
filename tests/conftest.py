import os

import pytest

from densenet_slim.cli import startup

# Tests run on the CPU. Those in tests/gpu start processes that see the GPUs again.
os.environ.setdefault("TEST_GPU_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
startup.import_tensorflow()

from tests.helpers.data import run_convert  # noqa: E402
from tests.helpers.training import make_images  # noqa: E402


@pytest.fixture(scope="session")
def color_records(tmp_path_factory):
    """Records of 48 images in three classes, with no validation split."""
    root = tmp_path_factory.mktemp("colors")
    return run_convert(make_images(root / "images"), root / "records", fraction=0)
