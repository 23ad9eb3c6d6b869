import json

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["densenet121", "densenet161", "densenet_bc_100_12", "densenet_40_12"])
def test_every_backend_matches_the_cpu(run_on_gpu, name):
    errors = json.loads(run_on_gpu("-m", "tests.gpu.compare_backends", name).splitlines()[-1])
    for backend in ("tensorflow float32", "xla float32"):
        assert max(error for name, error in errors[backend].items() if "gradient" not in name) < 1e-5, errors
        assert max(errors[backend].values()) < 5e-3, errors  # a gradient changes by this where one ReLU flips
    for quantity, xla_error in errors["xla bfloat16"].items():
        assert errors["cuda bfloat16"][quantity] < 1.5 * xla_error, errors
        assert errors["cuda float16"][quantity] < xla_error < 0.25, errors
