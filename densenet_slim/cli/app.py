"""Runs a command as a process: parses its flags, prepares the import of TensorFlow, and prints an error as one line."""

import contextlib
import gc
import inspect
import json
import os
import re
import sys
from types import ModuleType

from absl import app, flags, logging

from densenet_slim.cli import help_text, startup
from densenet_slim.utils import settings
from densenet_slim.utils.errors import UserError, extract_error_message, get_tensorflow_errors


def run_command(command: ModuleType) -> None:
    """Parses `sys.argv`, runs the command, and exits the process.

    Args:
        command: A module with a `Settings` class `Options`, and `main(options)`, or `main(options, *paths)` if it takes
            positional arguments. Its docstring is the usage text.
    """
    try:
        if requests := {"-h", "-?", "--help", "--helpshort", "--helpfull"}.intersection(sys.argv[1:]):
            startup.print_help(help_text.format_help(command.__doc__ or "", command.Options, "--helpfull" in requests))
            sys.exit(0)
        # Before a --flagfile is read, which can be a pipe.
        startup.restart_with_huge_pages(command.__name__.rpartition(".")[2])
        _define_flags(command)
        app.run(lambda argv: _run_main(command, argv[1:]), flags_parser=_parse_flags)
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os._exit(141)


def _define_flags(command: ModuleType) -> None:
    for field in command.Options.list_fields():
        parser, description = settings.create_parser(field), field.metadata["help"]
        if isinstance(parser, flags.BooleanParser):
            flags.DEFINE_bool(field.name, field.default, description, module_name=sys.argv[0])  # type: ignore[arg-type]
        else:
            choices = f"<{'|'.join(parser.enum_values)}>: " if isinstance(parser, flags.EnumParser) else ""
            serializer = flags.CsvListSerializer(",") if field.type == list[str] | None else flags.ArgumentSerializer()
            flags.DEFINE(parser, field.name, field.default, choices + description, flags.FLAGS, serializer, sys.argv[0])


def expand_flag_files(arguments: list[str]) -> list[str]:
    """Replaces each --flagfile with its flags. A value in a file can be a JSON string, which keeps its white space."""
    expanded = flags.FLAGS.read_flags_from_files(arguments)
    for index, argument in enumerate(expanded):
        if (match := re.fullmatch(r'(--\w+=)(".*")', argument)) and argument not in arguments:
            with contextlib.suppress(json.JSONDecodeError):
                expanded[index] = match[1] + json.loads(match[2])
    return expanded


def _parse_flags(argv: list[str]) -> list[str]:
    try:
        return app.parse_flags_with_usage([argv[0], *expand_flag_files(argv[1:])])
    except flags.Error as error:
        sys.exit(f"error: {error}")


def _run_main(command: ModuleType, paths: list[str]) -> None:
    logging.get_absl_handler().setFormatter(None)
    logger = logging.get_absl_logger()
    logger.setLevel(logger.getEffectiveLevel())
    logger.root.setLevel("WARNING")  # or other libraries' INFO lines would be printed with ours
    if paths and not inspect.getfullargspec(command.main).varargs:
        sys.exit(f"error: unexpected argument {paths[0]!r}; flags are written --name=value")
    try:
        given = [field.name for field in command.Options.list_fields() if flags.FLAGS[field.name].present]
        options = command.Options(**{name: flags.FLAGS[name].value for name in given})
        startup.configure_command()
        command.main(options, *paths)
        sys.stdout.flush()
        gc.freeze()  # spares the exit a collection
    except BrokenPipeError:
        raise
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except get_tensorflow_errors() as error:
        sys.exit(f"error: {extract_error_message(error.message)}")
