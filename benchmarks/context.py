"""The settings that every suite shares, and the command lines of densenet-slim and the peers."""

import dataclasses
import json
import pathlib
import shutil
import sys
from collections.abc import Mapping

from benchmarks.processes import Command

WEIGHTS, UNTUNED_WEIGHTS = "densenet121.tv_in1k", "densenet201.tv_in1k"
IMAGE_SIZES = {WEIGHTS: 224, UNTUNED_WEIGHTS: 320}  # for prediction
# Huge pages, and freed memory kept: PyTorch would otherwise fault its tensors in again at every step.
TUNED_MALLOC = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 34}"
# Ours are shorter, so that both sides of a long run end at about the same time.
OUR_TURN_SECONDS, PEER_TURN_SECONDS = 0.5, 1.0


def create_command(subcommand: str, *positional_arguments: object, **flags: object) -> Command:
    """Returns `densenet-slim subcommand` with `flags`, on this checkout's code."""
    arguments = [*(f"--{name}={value}" for name, value in flags.items()), *map(str, positional_arguments)]
    return Command([sys.executable, "-m", "densenet_slim", subcommand, *arguments])


@dataclasses.dataclass(frozen=True)
class BenchmarkContext:
    peer_python: str
    cifar_dir: pathlib.Path  # CIFAR-10's binary batches
    photo_dir: pathlib.Path  # 100 ImageNet-sized JPEG files
    work_dir: pathlib.Path
    real_data_dir: pathlib.Path = pathlib.Path()  # the repositories that fine_tuning_sets.py reads
    seed_count: int = 3  # for each fine-tuning run
    smoke: bool = False  # toy sizes, to check that a suite runs

    @property
    def repeat_count(self) -> int:
        return 1 if self.smoke else 3

    @property
    def min_turn_count(self) -> int:
        return 1 if self.smoke else 4

    def create_peer_command(self, module: str, settings: Mapping[str, object], tuned_malloc: bool = True) -> Command:
        """Returns the command that runs benchmarks/peers/`module`.py with `settings`."""
        environment = {
            "GLIBC_TUNABLES": TUNED_MALLOC if tuned_malloc else "",
            "HF_HUB_OFFLINE": "1",  # spares timm its requests to the Hub
            "OPENBLAS_THREAD_TIMEOUT": "4",  # as our command sets it
            "TF_ENABLE_ONEDNN_OPTS": "1",  # not Keras's default without AVX-512
            "TORCHINDUCTOR_CACHE_DIR": str(self.work_dir / "inductor"),
        }
        arguments = [self.peer_python, "-m", f"benchmarks.peers.{module}", json.dumps(settings, default=str)]
        return Command(arguments, environment)

    def clear_directory(self, name: str) -> pathlib.Path:
        """Returns the path of the scratch directory `name`, after deleting it."""
        directory = self.work_dir / "scratch" / name
        shutil.rmtree(directory, ignore_errors=True)
        directory.parent.mkdir(parents=True, exist_ok=True)
        return directory
