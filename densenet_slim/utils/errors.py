"""The exception that commands report without a traceback."""

import re
import sys
from typing import Any


class UserError(ValueError):
    """Bad input or a bad setting. The message names the cause and, where there is one, the fix."""


class InapplicableSettingError(UserError):
    """The setting `name` does not apply to a source, as when a table lacks the column that it names."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, str(self))


def get_tensorflow_errors(*others: type[Exception]) -> tuple[type[Any], ...]:
    """Returns the types for an `except` clause: `others`, and `tf.errors.OpError` if TensorFlow has been imported."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return (errors.OpError, *others) if errors else others


def extract_error_message(message: str) -> str:
    """A TensorFlow error without the graph nodes and Python stacks that it comes wrapped in."""
    bare = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*|\d+ root error\(s\) found.\s*\(0\) \w+:\s*", "", message)
    lines = [line for line in bare.splitlines() if line.strip()]
    wrapping = (" ", "\t", "Graph execution error", "Detected at node")
    return next((line for line in lines if not line.startswith(wrapping)), " ".join(lines)).strip()
