"""A bounded cache of plain data on disk. One that is damaged, shared, full or read-only costs only time."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from treadle import codec
from treadle.codec import digest as digest

MAX_BYTES = 256 << 20

_SHARDS = 16
"""Each folder is trimmed on its own, so that a store never lists the whole cache."""
_TRIMS_PER_SHARE = 64
"""How often, on average, a folder is listed while as much as it may hold is written to it."""
_DIGEST_BYTES = 32
_SUFFIX = ".treadle"
"""Only files that end so are ever removed, since the folder may be one that the user keeps things in."""


def _stamps(folder: str) -> Iterator[str]:
    """Yields a line for each file under a folder, which any write to the file changes."""
    with suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if not entry.is_dir():
                with suppress(OSError):
                    status = entry.stat()
                    yield f"{entry.path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            elif entry.name != "__pycache__":
                yield from _stamps(entry.path)


def _build() -> str:
    """Names this copy of Treadle, and what it runs on. With no files to go by, it names only this process."""
    files = sorted(_stamps(os.path.dirname(__file__))) or [os.urandom(16).hex()]
    return digest("\n".join(files), sys.version, sys.flags.optimize, np.__version__)


_BUILD = _build()
"""It is taken on import, so that code loaded before an edit cannot store its work as the edit's."""


def directory() -> str:
    chosen = os.environ.get("TREADLE_CACHE_DIR")
    if chosen:
        return os.path.expanduser(chosen)
    import platformdirs

    return platformdirs.user_cache_dir("treadle", appauthor=False)


def fetch(key: object) -> Any:
    """Returns the plain data that this build of Treadle put under a key, or None if missing or damaged."""
    data = load(digest(_BUILD, key))
    try:
        return None if data is None else codec.decode(data)
    except ValueError:
        return None


def put(key: object, value: object) -> None:
    """Keeps a value if the disk allows. Raises `TypeError` unless the key and the value are plain data."""
    store(digest(_BUILD, key), codec.encode(value))


def load(key: str | bytes) -> bytes | None:
    """Returns the bytes that were stored under the key, or None if they are missing or damaged."""
    name, path = _locate(key)
    try:
        with open(path, "rb") as file:
            checksum, data = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(name, data):
        return None
    with suppress(OSError):
        os.utime(path)
    return data


def store(key: str | bytes, data: bytes) -> None:
    """Keeps the data if it can. A reader sees all of an entry or none of it."""
    share = MAX_BYTES // _SHARDS
    if _DIGEST_BYTES + len(data) > share:
        return
    name, path = _locate(key)
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f"draft-{os.urandom(8).hex()}{_SUFFIX}")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(draft, "xb") as file:
            file.write(_checksum(name, data) + data)
        os.replace(draft, path)
        if int.from_bytes(os.urandom(8)) % share < _TRIMS_PER_SHARE * len(data):
            _trim(folder, share)
    except OSError:
        with suppress(OSError):
            os.remove(draft)


def _locate(key: str | bytes) -> tuple[str, str]:
    name = hashlib.sha256(key.encode() if isinstance(key, str) else key).hexdigest()
    return name, os.path.join(directory(), f"{int(name[:2], 16) % _SHARDS:x}", name + _SUFFIX)


def _checksum(name: str, data: bytes) -> bytes:
    """Hashes an entry with its name, so that a sound entry in the wrong place is not believed."""
    return hashlib.sha256(name.encode() + data).digest()


def _trim(folder: str, share: int) -> None:
    """Removes the entries that were used longest ago, until the folder is within its share."""
    entries = []
    with os.scandir(folder) as listing:
        for entry in listing:
            if entry.name.endswith(_SUFFIX):
                with suppress(OSError):
                    status = entry.stat()
                    entries.append((status.st_mtime_ns, status.st_size, entry.path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > share:
            with suppress(OSError):
                os.remove(path)
