"""Formats a command's --help: its usage, and then its flags by group."""

import dataclasses
import shutil
import textwrap
from typing import Any

from densenet_slim.utils.settings import COMMON, LEGACY, Settings

_HELP_COLUMN = 34


def format_help(usage: str, options_class: type[Settings], is_full: bool) -> str:
    """Returns the text. The flags that only slim's scripts need are listed if `is_full`."""
    fields, lines = options_class.list_fields(), [usage.strip()]
    order = {COMMON: -1, "Other": 1, LEGACY: 2}
    for group in sorted(
        dict.fromkeys(field.metadata["group"] for field in fields[::-1]), key=lambda x: order.get(x, 0)
    ):
        if is_full or group != LEGACY:
            lines += ["", f"{group}:", *map(_format_flag, options_class.list_fields(group=group))]
        else:
            lines += ["", "--helpfull also lists the flags that are accepted from slim's scripts."]
    return "\n".join([*lines, "--flagfile=FILE reads flags from a file, one on each line."])


def _format_flag(field: dataclasses.Field[Any]) -> str:
    is_boolean, text = field.type in (bool, bool | None), field.metadata["help"]
    name = f"  --{'[no]' * is_boolean}{field.name}"
    text += f" One of {', '.join(field.metadata['choices'])}." if field.metadata["choices"] else ""
    text += (
        f" Default: {str(field.default).lower() if is_boolean else field.default}."
        if field.default not in (None, "")
        else ""
    )
    width = max(min(shutil.get_terminal_size().columns, 120) - _HELP_COLUMN, 30)
    separator = "\n" + " " * _HELP_COLUMN
    return (name + separator if len(name) >= _HELP_COLUMN else name.ljust(_HELP_COLUMN)) + separator.join(
        textwrap.wrap(text, width)
    )
