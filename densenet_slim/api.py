"""The Python API. Each function's keywords are a command's flags, with the same defaults and validation."""

import dataclasses
import difflib
import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from densenet_slim.cli import audit, classify, compare, convert, evaluate, export, startup, train
from densenet_slim.inference.options import PredictOptions
from densenet_slim.utils.settings import SettingsType

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")


def _create_function(
    name: str,
    options_class: Callable[Keywords, SettingsType],
    run: Callable[[SettingsType], Result],
    data_keyword: str = "dataset_dir",
) -> Callable[Keywords, Result]:
    """Returns a function called `name` that passes its arguments to `options_class`, and the instance to `run`.

    Its argument `data_keyword` can be data in memory, whose relative paths start at the working directory.
    """
    fields = {field.name: field for field in dataclasses.fields(cast(Any, options_class)) if field.metadata}
    signature = inspect.signature(options_class)

    def function(*args: Any, **keywords: Any) -> Result:
        for keyword in keywords.keys() - fields.keys():
            hint = "".join(f"; use {match!r}" for match in difflib.get_close_matches(keyword, fields, 1))
            raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}{hint}")
        if not isinstance(keywords.get(data_keyword), str | os.PathLike | None):
            from densenet_slim.data.sources import in_memory

            path = keywords[data_keyword] = in_memory.store_source(keywords[data_keyword])
            keywords["image_dir"] = keywords.get("image_dir") or (os.getcwd() if path.endswith(".csv") else None)
        options = options_class(*args, **keywords)
        startup.configure_api()
        return run(options)

    arguments = "".join(f"    {key}: {x.metadata.get('help') or x.metadata['api_help']}\n" for key, x in fields.items())
    function.__doc__ = f"{run.__doc__}\n\nArgs:\n{arguments}\nRaises:\n    UserError: If an input is invalid."
    function.__name__ = function.__qualname__ = name
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name in fields]
    function.__signature__ = inspect.Signature(parameters, return_annotation=run.__annotations__["return"])  # type: ignore[attr-defined]
    return function


convert_dataset = _create_function("convert_dataset", convert.Options, convert.run, "source")
train_model = _create_function("train_model", train.Options, train.run)
evaluate_model = _create_function("evaluate_model", evaluate.Options, evaluate.run)
compare_runs = _create_function("compare_runs", compare.Options, compare.run)
export_model = _create_function("export_model", export.Options, export.run)
audit_dataset = _create_function("audit_dataset", audit.Options, audit.run)
load_model = _create_function("load_model", PredictOptions, classify.load)
