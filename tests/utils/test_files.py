"""Atomic writes."""

import os
import pathlib

import pytest
import tensorflow as tf

from densenet_slim.utils import files


def read_tree(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def write_tree(root, contents):
    for name, content in contents.items():
        pathlib.Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(root, name).write_text(content)


@pytest.mark.parametrize("name", ["run[1]", "run*", "run?", "run\\1"])
def test_an_escaped_path_matches_only_itself(tmp_path, name):
    write_tree(tmp_path, {f"{name}/a": "", "run1/a": ""})
    assert tf.io.gfile.glob(files.escape_glob(str(tmp_path / name)) + "/*") == [str(tmp_path / name / "a")]


def test_files_and_directories_are_replaced_only_when_the_block_succeeds(tmp_path):
    directory = tmp_path / "run[1]"
    old = {"a": "old", "model/weights": "old", "model/obsolete": "old", "unrelated": "old"}
    write_tree(directory, old)
    with pytest.raises(KeyboardInterrupt), files.write_atomically(str(directory)) as staging_directory:
        write_tree(staging_directory, {"a": "new"})
        raise KeyboardInterrupt
    assert read_tree(directory) == old
    with files.write_atomically(str(directory)) as staging_directory:
        write_tree(staging_directory, {"a": "new", "model/weights": "new"})
        assert (directory / "a").read_text() == "old"
    assert read_tree(directory) == {"a": "new", "model/weights": "new", "unrelated": "old"}
    assert sorted(os.listdir(directory)) == ["a", "model", "unrelated"]


def test_every_file_is_synced_before_entries_are_published_in_order(tmp_path, monkeypatch):
    events, rename = [], os.replace

    def record_rename(source, target):
        events.append(os.path.basename(target))
        rename(source, target)

    monkeypatch.setattr(os, "replace", record_rename)
    monkeypatch.setattr(os, "fsync", lambda file: events.append("fsync"))
    with files.write_atomically(str(tmp_path), publish_last=["b", "a"]) as staging_directory:
        write_tree(staging_directory, dict.fromkeys(["a", "b", "c/nested", "d"], "new"))
    assert events == ["fsync"] * 4 + ["c", "d", "b", "a"]


def test_a_missing_directory_is_created_only_on_success(tmp_path):
    directory = tmp_path / "a" / "b"
    with pytest.raises(RuntimeError), files.write_atomically(str(directory)):
        raise RuntimeError
    assert not os.listdir(tmp_path)
    with files.write_atomically(str(directory)) as staging_directory:
        write_tree(staging_directory, {"c": "new"})
    assert read_tree(tmp_path) == {"a/b/c": "new"}


def test_a_kept_staging_directory_is_not_published_by_the_next_writer(tmp_path):
    with (
        pytest.raises(RuntimeError),
        files.write_atomically(str(tmp_path), staging_name=".partial", keep_on_error=True) as staging_directory,
    ):
        write_tree(staging_directory, {"stale": "old"})
        raise RuntimeError
    assert read_tree(tmp_path) == {".partial/stale": "old"}
    with files.write_atomically(str(tmp_path), staging_name=".partial", keep_on_error=True) as staging_directory:
        write_tree(staging_directory, {"a": "new"})
    assert os.listdir(tmp_path) == ["a"]


def test_a_gfile_scheme_is_supported():
    with files.write_atomically("ram://atomic") as staging_directory:
        files.write_bytes(os.path.join(staging_directory, "a"), b"new")
    assert files.read_bytes("ram://atomic/a") == b"new"
    assert tf.io.gfile.listdir("ram://atomic") == ["a"]
