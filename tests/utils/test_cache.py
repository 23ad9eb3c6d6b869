"""The checksummed entries of the user's cache."""

import itertools
import os

import pytest

from densenet_slim.utils.cache import Cache


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_old_source(tmp_path / "source.py", "a")
    return tmp_path / "source.py"


@pytest.fixture
def load(source):
    """Returns a function of a key, whose result is the index of the build that produced the entry."""
    indices = itertools.count()
    return lambda key="key": int(Cache("kind").load_or_build([key], lambda: b"%d" % next(indices), [source]))


def write_old_source(path, text):
    path.write_text(text)
    os.utime(path, (1, 1))


def test_an_entry_depends_on_its_key_and_on_the_content_of_its_sources(source, load):
    assert [load(), load(), load("other"), load()] == [0, 0, 1, 0]
    write_old_source(source, "b")
    assert [load(), load()] == [2, 2]


def test_a_process_that_may_have_imported_an_older_source_stores_nothing(source, load):
    source.write_text("b")
    assert [load(), load()] == [0, 1]


def test_a_corrupt_entry_is_replaced(tmp_path, load):
    load()
    [entry] = tmp_path.glob("densenet-slim/kind/*")
    entry.write_bytes(entry.read_bytes()[:-1] + b"7")
    assert [load(), load()] == [1, 1]


def test_an_unwritable_cache_builds_every_time(tmp_path, load):
    (tmp_path / "densenet-slim").touch()
    assert [load(), load()] == [0, 1]


def test_no_truncation_or_flipped_bit_gives_other_content(source):
    cache, expected = Cache("kind"), bytes(range(100))
    cache.write(["key"], expected)
    [path] = cache.directory.iterdir()
    stored = path.read_bytes()
    assert cache.read(["key"]) == expected
    for index in range(len(stored)):
        for corrupt in (stored[:index], stored[:index] + bytes([stored[index] ^ 1]) + stored[index + 1 :]):
            path.write_bytes(corrupt)
            assert cache.read(["key"]) is None


def test_the_least_recently_used_entry_is_evicted(source):
    cache = Cache("kind", max_bytes=250)
    for key in ("read", "unread"):
        cache.write([key], bytes(100))
    for path in cache.directory.iterdir():
        os.utime(path, (1, 1))
    cache.read(["read"])
    cache.write(["new"], bytes(100))
    assert [key for key in ("read", "unread", "new") if cache.read([key])] == ["read", "new"]
