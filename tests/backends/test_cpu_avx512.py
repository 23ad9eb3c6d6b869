"""The AVX-512 and bfloat16 inference kernels, on a processor that cannot run them."""

import os
import pathlib
import pickle
import re
import subprocess
import sys

import pytest

from densenet_slim.graph import folding
from densenet_slim.utils import hardware
from tests.helpers.export import get_reference

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hardware.has_cpu_feature("avx2"), reason="needs x86"),
    pytest.mark.skipif(hardware.has_cpu_feature("avx512bf16"), reason="tests/graph runs these kernels natively"),
]


def run_script(action, cache_directory, stdin=b"", **environment):
    result = subprocess.run(
        [sys.executable, "-m", "tests.backends.run_avx512", action],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | {"XDG_CACHE_HOME": str(cache_directory)} | environment,
        capture_output=True,
        input=stdin,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def test_kernels_compile_to_bfloat16_instructions(tmp_path):
    assembly = run_script("compile", tmp_path, NUMBA_CPU_NAME="cooperlake", NUMBA_CPU_FEATURES="")
    assert len(re.findall(r"vdpbf16ps.*zmm", assembly)) >= 7 * 3  # seven rows of two vectors, and of one
    assert re.search(r"vcvtneps2bf16.*zmm", assembly)


def test_emulated_kernels_match_the_unfolded_network(tmp_path):
    references = map(get_reference, ("bottleneck", "plain", "imagenet"))
    cases = [(folding.fold_checkpoint(model), pixels[:5], logits[:5]) for model, pixels, logits in references]
    run_script("emulate", tmp_path, pickle.dumps(cases), NUMBA_OPT="0")  # as inference_compiler sets it
