"""Declares a setting once, as a dataclass field, from which its flag, keyword, help and resume check derive."""

import dataclasses
import os
import typing
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from absl import flags

from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize, Shape, parse_image_size

COMMON, LEGACY = "Common", "Accepted from slim's scripts"  # the first group of --help, and one that it omits
Path: TypeAlias = Any  # takes a string or an os.PathLike, and holds a string
SettingsType = TypeVar("SettingsType", bound="Settings")


def define(
    default: Any,
    help: str,
    minimum: float | None = None,
    maximum: float | None = None,
    *,
    choices: Sequence[str] = (),
    group: str = "Other",
    effect: Literal["direct", "resolved", "none"] = "direct",
    **extra: Any,
) -> Any:
    """Returns the field of one setting. Its annotation decides how it is parsed.

    Args:
        default: The value of the setting where it is not given.
        help: The text of --help, and of the API function's docstring.
        minimum: The inclusive lower bound of a number.
        maximum: The inclusive upper bound of a number.
        choices: The valid values of an enum.
        group: Its heading in --help.
        effect: How it changes a run's result. A `direct` setting is stored, and must be equal on resume. For a
            `resolved` one, the run compares only what it resolves to, such as the data's fingerprint.
        **extra: More metadata, for the module that declares the setting.
    """
    metadata = {"help": help, "bounds": (minimum, maximum), "choices": choices, "group": group, "effect": effect}
    return dataclasses.field(default=default, metadata=metadata | extra)


def define_ignored(default: Any, choices: Sequence[str] = ()) -> Any:
    """Returns the field of a slim flag that has no effect here."""
    return define(default, "It has no effect.", choices=choices, group=LEGACY, effect="none")


def define_unsupported(default: Any, alternative: str) -> Any:
    """Returns the field of a slim flag that cannot apply here. Any value but slim's `default` is an error."""
    return define(default, f"Not supported: {alternative}.", group=LEGACY, effect="none", alternative=alternative)


class _ImageSizeParser(flags.ArgumentParser[ImageSize]):
    """Parses a side or HEIGHTxWIDTH."""

    def parse(self, argument: str) -> ImageSize:
        return parse_image_size(argument)

    def flag_type(self) -> str:
        return "image size"


def create_parser(field: dataclasses.Field[Any]) -> flags.ArgumentParser[Any]:
    """Returns absl's parser for the type and choices of a field from `define`."""
    types = typing.get_args(field.type) or (field.type,)
    if field.metadata["choices"]:
        return flags.EnumParser(list(field.metadata["choices"]))
    parsers = {Shape: _ImageSizeParser, int: flags.IntegerParser, float: flags.FloatParser, bool: flags.BooleanParser}
    parsers[list[str]] = flags.ListParser
    return next((parser for kind, parser in parsers.items() if kind in types), flags.ArgumentParser)()


def _parse_value(field: dataclasses.Field[Any], value: Any) -> Any:
    parser = create_parser(field)
    if isinstance(value, list | tuple) and parser.flag_type() == flags.ListParser().flag_type():
        return [os.fspath(x) if isinstance(x, os.PathLike) else str(x) for x in value]
    if isinstance(value, list | tuple) and isinstance(parser, _ImageSizeParser):
        value = "x".join(map(str, value))
    try:
        parsed = parser.parse(os.fspath(value) if parser.flag_type() == "string" else str(value))
    except (TypeError, ValueError) as error:
        raise UserError(f"--{field.name}={value!r} is not a valid {parser.flag_type()}: {error}") from None
    minimum, maximum = field.metadata["bounds"]
    if parsed != parsed:  # NaN is outside no bound
        raise UserError(f"--{field.name}={value!r} is not a number")
    if minimum is not None and parsed < minimum:
        raise UserError(f"--{field.name} must be at least {minimum}, not {parsed}")
    if maximum is not None and parsed > maximum:
        raise UserError(f"--{field.name} must be at most {maximum}, not {parsed}")
    if "alternative" in field.metadata and parsed != field.default:
        raise UserError(f"--{field.name}={value!r} is not supported: {field.metadata['alternative']}")
    return parsed


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base of a command's options. Construction validates every value, and converts paths to strings.

    Raises:
        UserError: If a value has the wrong type, or is outside its bounds or choices.
    """

    def __post_init__(self) -> None:
        for field in self.list_fields():
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, _parse_value(field, value))

    @classmethod
    def list_fields(cls, **metadata: Any) -> list[dataclasses.Field[Any]]:
        """Returns the fields from `define` that have the given `metadata`."""
        fields = (field for field in dataclasses.fields(cls) if "help" in field.metadata)
        return [field for field in fields if all(field.metadata.get(key) == x for key, x in metadata.items())]

    def get_changed_values(self, **metadata: Any) -> dict[str, Any]:
        """Returns, by name, the values of `list_fields` that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in self.list_fields(**metadata))
        return {field.name: value for field, value in values if value != field.default}

    def extract(self, other_class: type[SettingsType], **values: Any) -> SettingsType:
        """Returns an `other_class` with `values`, and otherwise with this object's settings of the same names."""
        names = (field.name for field in other_class.list_fields() if hasattr(self, field.name))
        return other_class(**{name: getattr(self, name) for name in names} | values)
