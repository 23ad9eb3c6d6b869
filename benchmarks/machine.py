"""The hardware and the versions that results are recorded with."""

import os
import pathlib
import re
import subprocess
import sys

from benchmarks.processes import ROOT

_OUR_PACKAGES = ("tensorflow", "numba", "onnxruntime", "ai-edge-litert")
_PEER_PACKAGES = ("torch", "timm", "keras", "openvino")
_MEASURED_PATHS = ("densenet_slim", "nets", "benchmarks/*.py")


def _read_cpu_field(name: str) -> str:
    match = re.search(rf"^{name}\s*: (.*)$", pathlib.Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else "unknown"


def has_bfloat16() -> bool:
    """Returns whether the CPU has bfloat16 instructions. Without them, every runner is fastest in float32."""
    return "avx512_bf16" in _read_cpu_field("flags").split()


def describe_hardware() -> str:
    """Returns the processor model and the usable core count. A virtual machine's model name alone is ambiguous."""
    name, family, model = map(_read_cpu_field, ("model name", "cpu family", "model"))
    extension = "AVX-512" if "avx512f" in _read_cpu_field("flags").split() else "AVX2"
    return f"{name} (family {family}, model {model}, {extension}), {len(os.sched_getaffinity(0))} cores"


def read_commit() -> str:
    """Returns the last commit that changed the measured code, with `-dirty` if that has uncommitted changes."""

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments, "--", *_MEASURED_PATHS], cwd=ROOT, text=True).strip()

    return run_git("log", "-1", "--format=%h") + ("-dirty" if run_git("status", "--porcelain") else "")


def read_package_versions(peer_python: str) -> dict[str, str]:
    """Returns the versions of our main dependencies, and of the peers in `peer_python`."""
    script = "import importlib.metadata, sys; print(*map(importlib.metadata.version, sys.argv[1:]))"
    versions: dict[str, str] = {}
    for python, names in ((sys.executable, _OUR_PACKAGES), (peer_python, _PEER_PACKAGES)):
        output = subprocess.check_output([python, "-c", script, *names], text=True)
        versions |= zip(names, output.split(), strict=True)
    return versions
