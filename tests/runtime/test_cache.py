import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.glob("*/*"))


def test_what_is_stored_is_loaded(folder):
    assert cache.load("key") is None
    cache.store("key", b"one")
    cache.store(b"../other", b"")
    cache.store("key", b"two")
    assert (cache.load("key"), cache.load(b"../other")) == (b"two", b"")
    assert len(entries(folder)) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b * 2]
)
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(folder, damage):
    cache.store("key", b"contents")
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("key") is None
    cache.store("key", b"contents")
    assert cache.load("key") == b"contents"


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.store("a", b"first")
    cache.store("b", b"second")
    one, other = entries(folder)
    other.write_bytes(one.read_bytes())
    assert (cache.load("a"), cache.load("b")) in [(b"first", None), (None, b"second")]


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.write_text("a file is in the way")
    cache.store("key", b"contents")
    assert cache.load("key") is None


def test_the_size_is_bounded_and_recent_use_counts(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 64_000)
    cache.store("favourite", bytes(1000))
    foreign = entries(folder)[0].with_name("notes.txt")
    foreign.write_text("not the cache's")
    for number in range(150):
        for path in entries(folder):
            os.utime(path, (0, 0))
        assert cache.load("favourite") is not None
        cache.store(str(number), bytes(1000))
    assert sum(path.stat().st_size for path in entries(folder)) <= 64_000
    assert foreign.exists()


def test_readers_never_see_half_an_entry(folder):
    versions = [bytes([number]) * 50_000 for number in range(4)]

    def store_and_load(data):
        cache.store("key", data)
        return cache.load("key")

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(store_and_load, versions * 10)) - {None} <= set(versions)
    assert cache.load("key") in versions
