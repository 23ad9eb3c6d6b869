"""Replacing, listing and clearing conversions, and reusing the work on unchanged files."""

import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

from densenet_slim.cli import cache as cache_command
from densenet_slim.data.images import decoding
from densenet_slim.utils import files
from tests.helpers.data import (
    decode_images,
    encode_image,
    make_noise,
    open_split,
    replace_keeping_size_and_mtime,
    run_convert,
    write_file,
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """Unlike `private_cache`, it shares no directory that these tests would list or clear."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def photos(tmp_path):
    """BMP files, which both passes of a conversion decode."""
    for index in range(12):
        write_file(tmp_path / f"photos/{index % 2}/{index}.bmp", encode_image(make_noise(index), "BMP"))
    return tmp_path / "photos"


def edit_image(photos, seed):
    replace_keeping_size_and_mtime(photos / "0/0.bmp", encode_image(make_noise(seed), "BMP"))


def list_conversions():
    return set(pathlib.Path(files.get_cache_directory("converted")).iterdir())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".npz"}


def test_a_conversion_replaces_its_predecessor_unless_that_is_being_read(photos):
    reading = open_split(photos)
    for seed in (100, 101):
        edit_image(photos, seed)
        open_split(photos)
    assert len(list_conversions()) == 2
    assert len(decode_images(reading)) == reading.num_samples
    del reading
    assert {pathlib.Path(open_split(photos).data_sources[0]).parent} == list_conversions()


def test_the_lease_of_another_process_ends_when_it_is_killed(photos):
    open_split(photos)
    (entry,) = list_conversions()
    program = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    lease_path = os.path.join(files.get_cache_directory("leases"), f"{entry.name}.0")
    with subprocess.Popen([sys.executable, "-c", program, lease_path], stdin=-1, stdout=-1) as reader:
        reader.stdout.readline()
        edit_image(photos, 100)
        open_split(photos)
        assert entry.exists()
        reader.kill()
    open_split(photos)
    assert not entry.exists()


def test_the_command_lists_and_clears_every_part(photos, tmp_path, capsys):
    root = pathlib.Path(files.get_cache_directory(""))
    for name in ("cuda/kernel.json", "xla/key/program", "indexes/a.npz", "converted/released/dataset.json"):
        write_file(root / name, bytes(1 << 20))
    (root / "link").symlink_to(photos)
    reading = open_split(photos)
    cache_command.main(cache_command.Options())
    listing = capsys.readouterr().out
    for expected in (
        f"1.0 MiB  {root}/xla\n",
        f"{photos}  in use\n",
        "released  kept for a run of format 1",
        "4.0 MiB",
    ):
        assert expected in listing
    cache_command.main(cache_command.Options(clear=True))
    assert sorted(os.listdir(root)) == ["converted", "leases"]
    assert len(decode_images(reading)) == reading.num_samples
    del reading
    cache_command.main(cache_command.Options(clear=True))
    assert (list_conversions(), len(list(photos.glob("*/*")))) == (set(), 12)


@pytest.mark.parametrize("change", ["edit", "add class", "corrupt shard", "delete output"])
def test_reconversion_decodes_only_what_it_must_and_equals_a_first_conversion(photos, tmp_path, monkeypatch, change):
    first = run_convert(photos, tmp_path / "first")
    edit_image(photos, 100)
    if change == "add class":
        write_file(photos / "-1/new.bmp", encode_image(make_noise(101), "BMP"))
    for shard in first.glob("*.tfrecord") if change == "corrupt shard" else ():
        shard.write_bytes(bytes(shard.stat().st_size))
    if change == "delete output":
        shutil.rmtree(first)
    decoded_names, decode_image = [], decoding.decode_image
    monkeypatch.setattr(
        decoding, "decode_image", lambda data, name: decoded_names.append(name) or decode_image(data, name)
    )
    second = run_convert(photos, tmp_path / "second")
    assert len(decoded_names) == {"edit": 2, "add class": 4}.get(change, 13)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty cache"))
    reference = run_convert(photos, tmp_path / "reference")
    assert read_files(second) == read_files(reference)
    assert open_split(second).fingerprint == open_split(reference).fingerprint


def test_a_new_intensity_range_rescales_unchanged_images(tmp_path):
    for name, value in (("a/0.png", 1000), ("b/0.png", 500)):
        write_file(tmp_path / name, encode_image(np.full((8, 8), value, np.uint16)))
    assert {image.max() for image in decode_images(open_split(tmp_path))} == {249, 125}
    write_file(tmp_path / "b/0.png", encode_image(np.full((8, 8), 4095, np.uint16)))
    assert {image.max() for image in decode_images(open_split(tmp_path))} == {62, 255}
