"""The disk cache as separate processes see it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import run_script

SCRIPT = """
    import os
    from helpers import outer

    FACTOR = float(os.environ["FACTOR"])

    @td.kernel
    def total(x: Array[f32]) -> f32:
        result = 0.0
        for i in range(len(x)):
            result += FACTOR * outer(x[i])
        return result

    print(total(np.ones(10, np.float32)))
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def result(folder, cache, *, offset=1, factor=1, start=""):
    folder.mkdir(exist_ok=True)
    (folder / "helpers.py").write_text(
        f"{start}def inner(v):\n    return v + {offset}\ndef outer(v):\n    return inner(v)\n"
    )
    variables = {"TREADLE_CACHE_DIR": cache, "TREADLE_PREFER": "cpu", "PYTHONDONTWRITEBYTECODE": 1}
    done = run_script(folder, SCRIPT, FACTOR=factor, **variables)
    assert done.stderr == ""
    return float(done.stdout)


def entries(cache):
    """Storing an entry again replaces its file, and so its inode."""
    return {path: path.stat().st_ino for path in cache.rglob("*") if path.is_file()}


def test_a_second_process_compiles_nothing_and_an_edit_is_never_missed(tmp_path, cache):
    assert result(tmp_path, cache) == 20
    stored = entries(cache)
    assert result(tmp_path / "elsewhere", cache) == 20
    assert stored and entries(cache) == stored
    assert result(tmp_path, cache, offset=2) == 30
    assert result(tmp_path, cache, offset=2, factor=3) == 90


def test_processes_share_it_and_mend_what_is_damaged(tmp_path, cache):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda name: result(tmp_path / name, cache), "ab")) == [20, 20]
    sound = {path: path.read_bytes() for path in entries(cache)}
    for path, data in sound.items():
        path.write_bytes(data[: len(data) // 2])
    assert result(tmp_path, cache) == 20
    assert {path: path.read_bytes() for path in entries(cache)} == sound


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path, cache):
    cache.write_text("a file is in the way")
    assert result(tmp_path, cache) == 20


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX's permissions and limits")
def test_a_cache_that_takes_no_writes_still_serves_what_it_has(tmp_path, cache):
    assert result(tmp_path, cache) == 20
    stored = entries(cache)
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o500)
    # Permissions do not stop root, but a limit on the size of files does, as a full disk would.
    full = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    assert [result(tmp_path, cache, factor=each, start=full) for each in (1, 2)] == [20, 40]
    assert entries(cache) == stored
