import contextlib
import functools
import shutil

import pytest

from tests.helpers.evaluation import save_checkpoint
from tests.helpers.export import FILES, make_model, run_export


@pytest.fixture(scope="session")
def copy_export(tmp_path_factory):
    """A function that copies a variant's export, made once a session, to the working directory. It returns its path."""

    @functools.cache
    def export_once(format, variant):
        with contextlib.chdir(directory := tmp_path_factory.mktemp("export")):
            run_export(save_checkpoint(make_model(variant), "run"), format)
        return directory

    def copy_files(format, variant="imagenet"):
        shutil.copytree(export_once(format, variant), ".", dirs_exist_ok=True)
        return FILES[format]

    return copy_files
