"""What the fork server of `forked_command` imports. It must run no op: TensorFlow's threads do not survive a fork."""

import gc
import importlib

from densenet_slim.cli import startup

startup.import_tensorflow()
for name in ("cli.train", "training.cross_validation", "backends.cpu.training.backend"):
    importlib.import_module(f"densenet_slim.{name}")
for name in ("scipy.optimize", "sklearn.metrics"):
    importlib.import_module(name)
gc.freeze()  # a collection in the child would otherwise copy every page
