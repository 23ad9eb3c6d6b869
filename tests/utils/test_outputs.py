"""The output check."""

import os

import pytest

from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard
from tests.helpers.data import write_file


@pytest.mark.parametrize(
    "output", ["labels.csv", "alias.csv", "photos", "photos/new/a.csv", "link/a.csv", "photos/out/a", "."]
)
def test_an_output_cannot_overlap_an_input(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "labels.csv", b"path,label")
    write_file(tmp_path / "photos" / "a.png", b"pixels")
    (tmp_path / "elsewhere").mkdir()
    for link, target in {"alias.csv": "labels.csv", "link": "photos", "photos/out": "elsewhere"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.raises(UserError, match="the input"):
        OutputGuard("eval", ["labels.csv", tmp_path / "photos"]).check([output])


@pytest.mark.parametrize("filename", ["scores[1].csv", "scores[1].csv/variables/data"])
def test_a_command_replaces_only_its_own_unmodified_output(tmp_path, filename):
    guard, path = OutputGuard("eval", []), tmp_path / "out" / "scores[1].csv"
    guard.check([path])
    write_file(tmp_path / "out" / filename, b"first")
    with pytest.raises(UserError, match="eval did not write it"):
        guard.check([path])
    guard.record([path])
    path = (tmp_path / "out").rename(tmp_path / "moved") / path.name
    guard.check([path])
    assert guard.is_own_output(path)
    assert not OutputGuard("eval", [path]).is_own_output(path)
    with pytest.raises(UserError, match="classify did not write it"):
        OutputGuard("classify", []).check([path])
    write_file(tmp_path / "moved" / filename, b"edit!")
    with pytest.raises(UserError, match="modified since"):
        OutputGuard("eval", []).check([path])


def test_empty_files_and_devices_are_accepted(tmp_path):
    paths = [write_file(tmp_path / "empty", b""), os.devnull]
    guard = OutputGuard("eval", [])
    guard.check(paths)
    guard.record([os.devnull])
    with pytest.raises(UserError, match="did not write it"):
        guard.check([write_file(tmp_path / "other.csv", b"a")])
