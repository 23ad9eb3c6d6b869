"""The Python API. Each function's keywords are a command's flags, with the same defaults and validation."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from densenet_slim.cli import audit, classify, compare, convert, evaluate, export, settings, startup, train

Keywords = ParamSpec("Keywords")
Flags = TypeVar("Flags", bound=settings.Settings)
Result = TypeVar("Result")


def _create_function(
    name: str, flags_class: Callable[Keywords, Flags], run: Callable[[Flags], Result]
) -> Callable[Keywords, Result]:
    """Returns a function called `name` that passes its arguments to `flags_class`, and the instance to `run`."""
    signature = inspect.signature(flags_class)

    def function(*args: Keywords.args, **keywords: Keywords.kwargs) -> Result:
        for keyword in keywords.keys() - signature.parameters.keys():
            hint = "".join(f"; use {match!r}" for match in difflib.get_close_matches(keyword, signature.parameters, 1))
            raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}{hint}")
        flags = flags_class(*args, **keywords)
        startup.configure_api()
        return run(flags)

    fields: tuple[dataclasses.Field[Any], ...] = dataclasses.fields(flags_class)  # type: ignore[arg-type]
    arguments = "".join(f"    {field.name}: {field.metadata['help']}\n" for field in fields)
    function.__doc__ = f"{run.__doc__}\n\nArgs:\n{arguments}\nRaises:\n    UserError: If an input is invalid."
    function.__name__ = function.__qualname__ = name
    function.__signature__ = signature.replace(return_annotation=run.__annotations__["return"])  # type: ignore[attr-defined]
    return function


convert_dataset = _create_function("convert_dataset", convert.Flags, convert.run)
train_model = _create_function("train_model", train.Flags, train.run)
evaluate_model = _create_function("evaluate_model", evaluate.Flags, evaluate.run)
compare_runs = _create_function("compare_runs", compare.Flags, compare.run)
export_model = _create_function("export_model", export.Flags, export.run)
audit_dataset = _create_function("audit_dataset", audit.Flags, audit.run)
load_model = _create_function("load_model", classify.LoadFlags, classify.load)
