"""In a checkout or an editable installation, loads three subpackages from the root's directories of those names.

A wheel has them as real files; see hatch_build.py.
"""

import importlib
import importlib.abc
import importlib.util
import pathlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_ROOT = pathlib.Path(__file__).resolve().parents[1]
_NAMES = ("densenet_slim.nets", "densenet_slim.datasets", "densenet_slim.preprocessing")


class _CheckoutFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Where `import nets` finds the root's package, both names denote the same modules, so there is one registry."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec("nets")
        self._has_alias = bool(spec and spec.origin and pathlib.Path(spec.origin).resolve().parents[1] == _ROOT)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if self._has_alias and name.split(".")[:2] == ["densenet_slim", "nets"]:
            return ModuleSpec(name, self)
        return PathFinder.find_spec(name, [str(_ROOT)]) if name in _NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix("densenet_slim."))


def install_finder() -> None:
    """Does nothing in an installed wheel."""
    if not (_ROOT / "densenet_slim" / "nets" / "densenet.py").exists():
        sys.meta_path.insert(0, _CheckoutFinder())
