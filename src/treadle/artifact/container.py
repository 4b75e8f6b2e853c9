"""The bytes of a file: a header with a checksum, the structure as JSON, and the contents of arrays."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import stat
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NoReturn

import numpy as np

from treadle.artifact.fields import Damage, require
from treadle.artifact.tags import REVISION
from treadle.errors import ArtifactError

MAGIC = b"TRDL"
MOST_STRUCTURE_BYTES = 32 << 20
MOST_NESTING = 256
_HEADER = struct.Struct("<4sIQQ")
_DIGEST_BYTES = 32


def refusal(path: str, problem: object, revision: int | None = REVISION) -> ArtifactError:
    found = "Its revision is unknown" if revision is None else f"It has revision {revision} of the format"
    return ArtifactError(
        f"{path} cannot be loaded: {problem}.\n{found}, and this Treadle reads revision {REVISION}. "
        f"Rebuild it from its source: treadle build app.py:name -o {path}"
    )


def _checksum(parts: Sequence[Any]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def encoded(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


def decoded(text: bytes) -> Any:
    def refuse(spelling: str) -> NoReturn:
        raise Damage("its structure has a number that is no integer")

    require(len(text) <= MOST_STRUCTURE_BYTES, f"its structure is past {MOST_STRUCTURE_BYTES:,} bytes")
    # The parser recurses, so the depth is measured first, on what is left without the strings.
    outside = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    require(b"{" not in outside, "its structure has an object, where the format has only arrays")
    letters = np.frombuffer(outside, np.uint8)
    steps = (letters == ord("[")).view(np.int8) - (letters == ord("]")).view(np.int8)
    deepest = np.cumsum(steps, dtype=np.int32).max(initial=0)
    require(deepest <= MOST_NESTING, f"its structure nests more than {MOST_NESTING} deep")
    try:
        return json.loads(text.decode(), parse_float=refuse, parse_constant=refuse)
    except ValueError as error:
        raise Damage(f"its structure is not JSON ({error})") from None


def write(path: str, text: bytes, contents: Sequence[Any]) -> None:
    """Replaces the file in one step, so that a reader finds either the old one or the new one, whole."""
    header = _HEADER.pack(MAGIC, REVISION, len(text), sum(map(len, contents)))
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.trdl.part")
    try:
        with open(draft, "xb") as file:
            file.writelines([header, _checksum([header, text, *contents]), text, *contents])
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def read(path: str) -> tuple[bytes, bytes]:
    """Returns a file's JSON and its arrays' contents, after checking its header and checksum."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise refusal(path, "it is not a regular file", None)
    with open(path, "rb") as file:
        start = file.read(_HEADER.size + _DIGEST_BYTES)
        if len(start) < 8 or not start.startswith(MAGIC):
            raise refusal(path, "it does not start with TRDL and a revision, so it is no saved plan", None)
        if (revision := int.from_bytes(start[4:8], "little")) != REVISION:
            raise refusal(path, "another version of Treadle wrote it", revision)
        try:
            return _parts(file, start, os.fstat(file.fileno()).st_size)
        except Damage as problem:
            raise refusal(path, problem) from None


def _parts(file: BinaryIO, start: bytes, size: int) -> tuple[bytes, bytes]:
    header, digest = start[: _HEADER.size], start[_HEADER.size :]
    require(len(digest) == _DIGEST_BYTES, "it ends inside its header")
    *_, structure, contents = _HEADER.unpack(header)
    require(structure <= MOST_STRUCTURE_BYTES, f"its structure is past {MOST_STRUCTURE_BYTES:,} bytes")
    expected = len(start) + structure + contents
    require(size == expected, f"it has {size:,} bytes, and its header says {expected:,}")
    parts = file.read(structure), file.read(contents)
    require(_checksum([header, *parts]) == digest, "its checksum is wrong, so it was damaged")
    return parts
