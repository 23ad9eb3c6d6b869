"""The GPU's speed cases: the trainer on records, and batched inference, beside PyTorch and Keras."""

import io
import itertools
import json
import pathlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from benchmarks.processes import Command

SGD_FLAGS = ["--recipe=fast", "--optimizer=nesterov", "--momentum=0.9", "--learning_rate=0.01", "--weight_decay=1e-4"]
_TORCH_MODES = {"PyTorch, compiled": "reduce-overhead", "PyTorch, eager": False}


class Case(NamedTuple):
    model: str
    size: int
    batch: int
    memory_gb: int  # an estimate of what all its runners hold on the GPU together
    task: str = "training"

    def __str__(self) -> str:
        return f"{self.task}, {self.model}, {self.size} px, batch {self.batch}"


class Runner(NamedTuple):
    """A program that logs its steps until it is killed, and its peak memory in `directory`/metrics.jsonl."""

    case: Case
    name: str
    arguments: list[str]
    directory: pathlib.Path

    @property
    def command(self) -> Command:
        return Command([sys.executable, *self.arguments], turn_seconds=1)


CASES = (
    Case("densenet_bc_100_12", 32, 64, 16),
    Case("densenet121", 224, 32, 20),
    Case("densenet121", 224, 128, 40),
    Case("densenet169", 160, 32, 11),
    Case("densenet_40_12", 32, 64, 9),
    Case("densenet121", 224, 128, 9, "inference"),
)


def write_records(photos: list[pathlib.Path], directory: pathlib.Path) -> None:
    """Writes the photos, repeated, in slim's layouts: 6,400 as they are, and 50,000 as PNGs of 32 pixels."""
    import tensorflow as tf

    def encode_thumbnail(path: pathlib.Path) -> bytes:
        Image.open(path).convert("RGB").resize((32, 32)).save(buffer := io.BytesIO(), "png")
        return buffer.getvalue()

    layouts = [
        ("cifar10/cifar10_train.tfrecord", encode_thumbnail, 50_000),
        ("imagenet/train-00000-of-00001", pathlib.Path.read_bytes, 6400),
    ]
    for filename, encode, count in layouts:
        records = []
        for index, path in enumerate(photos):
            example = tf.train.Example()
            example.features.feature["image/encoded"].bytes_list.value.append(encode(path))
            example.features.feature["image/class/label"].int64_list.value.append(index % 9 + 1)
            records.append(example.SerializeToString())
        (directory / filename).parent.mkdir(parents=True)
        with tf.io.TFRecordWriter(str(directory / filename)) as writer:
            for record in itertools.islice(itertools.cycle(records), count):
                writer.write(record)
    (directory / "imagenet/labels.txt").write_text("".join(f"{index}:class{index}\n" for index in range(1000)))


def create_trainer(case: Case, name: str, directory: pathlib.Path, *flags: str) -> Runner:
    """Returns a runner of train_image_classifier.py, at full size from the first step."""
    dataset, train_dir = "cifar10" if case.size == 32 else "imagenet", _get_run_directory(case, name, directory)
    arguments = ["train_image_classifier.py", f"--dataset_name={dataset}", f"--dataset_dir={directory / dataset}"]
    arguments += [f"--train_dir={train_dir}", f"--model_name={case.model}", f"--train_image_size={case.size}"]
    arguments += [f"--batch_size={case.batch}", "--max_number_of_steps=1000000", "--validation_fraction=0"]
    return Runner(case, name, [*arguments, "--noprogressive_resizing", *flags], train_dir)


def list_runners(case: Case, directory: pathlib.Path, weights: str) -> Iterator[Runner]:
    """Yields the runners of one case. All compute in bfloat16."""

    def create_loop(name: str, framework: str, **settings: object) -> Runner:
        run_directory = _get_run_directory(case, name, directory)
        run_directory.mkdir(parents=True)
        settings |= case._asdict() | {"framework": framework, "metrics_path": str(run_directory / "metrics.jsonl")}
        settings |= {"classes": 10 if case.size == 32 else 1000, "bfloat16": True, "channels_last": True, "xla": True}
        return Runner(case, name, ["-m", "benchmarks.gpu.step_loops", json.dumps(settings)], run_directory)

    for backend in ("cuda", "xla"):
        if case.task == "training":
            yield create_trainer(case, backend, directory, f"--backend={backend}", *SGD_FLAGS)
        else:
            yield create_loop(backend, "ours", backend=backend, weights=weights)
    for name, mode in _TORCH_MODES.items():
        if mode or case.task == "training":
            yield create_loop(name, "torch", compiled=mode)
    if case in CASES[:2]:
        yield create_trainer(case, "cuda, Muon", directory, "--backend=cuda")
        yield create_loop("Keras, XLA", "keras")


def _get_run_directory(case: Case, name: str, directory: pathlib.Path) -> pathlib.Path:
    return directory / "runs" / f"{case} {name}".replace(",", "").replace(" ", "_")
