"""The Jinja settings of every HTML page, under which users' text stays text."""

import pathlib

import jinja2

from densenet_slim.utils import text


def create_template_environment(directory: pathlib.Path) -> jinja2.Environment:
    """Returns an environment for the templates in `directory`. It escapes every value that is not Markup."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(directory),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.escape_unprintable(value) if type(value) is str else value,
    )
