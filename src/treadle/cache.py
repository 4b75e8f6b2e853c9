"""A bounded cache of bytes on disk. One that is damaged, shared or read-only costs only time."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

MAX_BYTES = 256 << 20

_SHARDS = 16
"""Each folder is trimmed on its own, so that a store never lists the whole cache."""
_DIGEST_BYTES = 32
_SUFFIX = ".treadle"
"""Only files that end so are ever removed, since the folder may be one that the user keeps things in."""


def directory() -> str:
    chosen = os.environ.get("TREADLE_CACHE_DIR")
    if chosen:
        return os.path.expanduser(chosen)
    import platformdirs

    return platformdirs.user_cache_dir("treadle", appauthor=False)


def load(key: str | bytes) -> bytes | None:
    """What was stored under the key, or None if it is missing or damaged."""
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
    name, path = _locate(key)
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f"draft-{os.urandom(8).hex()}{_SUFFIX}")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(draft, "xb") as file:
            file.write(_checksum(name, data) + data)
        os.replace(draft, path)
        _trim(folder)
    except OSError:
        with suppress(OSError):
            os.remove(draft)


def _locate(key: str | bytes) -> tuple[str, str]:
    name = hashlib.sha256(key.encode() if isinstance(key, str) else key).hexdigest()
    return name, os.path.join(directory(), f"{int(name[:2], 16) % _SHARDS:x}", name + _SUFFIX)


def _checksum(name: str, data: bytes) -> bytes:
    """Covers the name too, so that a sound entry in the wrong place is not believed."""
    return hashlib.sha256(name.encode() + data).digest()


def _trim(folder: str) -> None:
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
        if kept > MAX_BYTES // _SHARDS:
            with suppress(OSError):
                os.remove(path)
