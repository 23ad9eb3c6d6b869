"""A user's program, which test_installation.py runs against an installed package in a directory with `images/`."""

import importlib
import logging
import os
import pathlib
import signal
import sys

from absl import flags

import datasets
import densenet_slim


def get_process_state():
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    root_logger = logging.root.level, list(logging.root.handlers)
    return dict(os.environ), list(sys.path), os.getcwd(), handlers, root_logger, flags.FLAGS.is_parsed()


initial_environment = dict(os.environ)
converted = densenet_slim.convert_dataset(source=pathlib.Path("images"), dataset_dir="data", validation_fraction=0.25)
assert converted.split_counts == {"train": 34, "validation": 14}
importlib.import_module("tensorflow")  # which conversion does not need; the API's settings apply to it
changed_names = {name for name, _ in os.environ.items() ^ initial_environment.items()}
assert not any(name.startswith(("OMP_", "TF_ENABLE", "TF_ONEDNN", "TF_USE", "GLIBC")) for name in changed_names)
initial_state = get_process_state()  # after TensorFlow's own import, which sets variables too

for step in (20, 40):
    trained = densenet_slim.train_model(
        dataset_dir="data",
        train_dir="run",
        model_name="densenet_bc_10_4",
        batch_size=8,
        precision="float32",
        num_epochs=10,
        max_number_of_steps=step,
    )
    assert trained.step == step
evaluated = densenet_slim.evaluate_model(checkpoint_path="run", dataset_dir="data", report=False)
assert evaluated.count == 14 and evaluated.accuracy > 0.9, evaluated.accuracy
exported = densenet_slim.export_model(checkpoint_path="run", output_file="model.pb")
paths = [f"images/class{label}/0.PNG" for label in range(3)]
for checkpoint_path in ("run", exported.output_file):
    assert list(densenet_slim.load_model(checkpoint_path).predict(paths).labels) == ["class0", "class1", "class2"]

assert get_process_state() == initial_state, (get_process_state(), initial_state)
assert sys.modules["datasets"] is datasets and hasattr(datasets, "load_dataset")
assert "densenet_slim.backends.cpu.training.backend" in sys.modules

import tensorflow as tf  # noqa: E402
from densenet_slim.datasets import dataset_factory  # noqa: E402
from densenet_slim.preprocessing import preprocessing_factory  # noqa: E402
from tensorflow.python.framework import kernels  # noqa: E402

from densenet_slim.nets import nets_factory  # noqa: E402

assert any(kernel.op.startswith("DenseNet") for kernel in kernels.get_all_registered_kernels().kernel)
assert dataset_factory.get_dataset(None, "train", "data").num_samples == 34
assert preprocessing_factory.get_preprocessing("cifarnet")(tf.zeros([9, 9, 3], tf.uint8), 8, 8).shape == (8, 8, 3)
print(nets_factory.__name__, nets_factory.__file__)
