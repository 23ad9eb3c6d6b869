import gc
import os

import pytest

from densenet_slim.cli import startup

# Tests run on the CPU. Those in tests/gpu start processes that see the GPUs again.
os.environ.setdefault("TEST_GPU_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# On small matrices, BLAS threads that spin while other tests use the cores take ten times as long.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The same XLA programs, without LLVM's optimization passes, which take half of the time to compile them for a CPU.
os.environ.setdefault("TEST_USER_XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ['TEST_USER_XLA_FLAGS']}"
# By default, matplotlib would index the system's fonts again under each test's XDG_CACHE_HOME.
os.environ.setdefault("MPLCONFIGDIR", os.path.join(os.path.dirname(__file__), "..", ".pytest_cache", "matplotlib"))
startup.configure_command()  # TensorFlow is imported during collection, which xdist's controller skips


def pytest_collection_finish():
    gc.freeze()  # or every full collection would traverse the imported modules


@pytest.fixture(scope="session")
def color_records(tmp_path_factory):
    """Records of 48 images in three classes, with no validation split."""
    from tests.helpers.data import run_convert
    from tests.helpers.training import make_images

    root = tmp_path_factory.mktemp("colors")
    return run_convert(make_images(root / "images"), root / "records", fraction=0)
