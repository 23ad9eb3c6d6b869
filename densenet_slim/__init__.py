"""DenseNet on TensorFlow in the TF-Slim layout. docs/api.md is the reference of the names below.

They are imported on first use, so that importing this package does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from densenet_slim import _checkout_finder
from densenet_slim.utils.version import __version__ as __version__

_checkout_finder.install_finder()

if TYPE_CHECKING:
    from densenet_slim.api import (
        audit_dataset,
        compare_runs,
        convert_dataset,
        evaluate_model,
        export_model,
        load_model,
        train_model,
    )
    from densenet_slim.checkpoints.graph_initialization import create_init_fn
    from densenet_slim.utils.errors import UserError
else:  # hidden from type checkers, so that they report a misspelled name

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {"create_init_fn": "checkpoints.graph_initialization", "UserError": "utils.errors"}.get(name, "api")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "UserError",
    "audit_dataset",
    "compare_runs",
    "convert_dataset",
    "create_init_fn",
    "evaluate_model",
    "export_model",
    "load_model",
    "train_model",
]
