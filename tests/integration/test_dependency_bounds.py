"""The declared lower bounds exclude the releases that are known not to work."""

import pathlib
import tomllib

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(("name", "version"), [("pydicom", "3.0.0"), ("pillow", "11.3.0"), ("pillow", "13.0.0")])
def test_a_faulty_release_is_excluded(name, version):
    requirements = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dicom"])
    assert version not in next(each for each in requirements if each.name == name).specifier
