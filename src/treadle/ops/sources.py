"""An operation's input as its kernels see it: elements with their keys, of which a count may exist."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.lang import i32, u32
from treadle.ops.bundles import bundle


@bundle
class Source(NamedTuple):
    values: Any
    keys: Any
    """An array beside the values, or None. Both are in chunks of `width` elements."""
    key: Any
    """A function of a value and `args`, or None."""
    args: Any
    capacity: Any
    header: Any
    """An array that holds the count, or None."""
    width: int


def length_of(source: Source) -> Any:
    if source.header is None:
        return source.capacity
    return i32(min(u32(source.header[0]), u32(source.capacity)))


def clamped(index: Any, array: Any) -> Any:
    """An index that needs no check. It is for one that is known to be in range, or whose load is unused."""
    return i32(min(u32(index), u32(len(array) - 1)))


def upto(width: int) -> Any:
    """`range(width)` as a tuple, over which a loop is always unrolled."""
    return (0, 1, 2, 3) if width == 4 else (0, 1) if width == 2 else (0,)


def chunk_at(array: Any, chunk: Any, width: int) -> Any:
    """The elements of a chunk. Past the end, those of the last."""
    if width == 1:
        return (array[clamped(chunk, array)],)
    return array[clamped(chunk, array)]


def keys_at(source: Source, chunk: Any) -> Any:
    """What `key_from` makes a chunk's keys of. Loading is apart so that it can go ahead."""
    return chunk_at(source.values if source.keys is None else source.keys, chunk, source.width)


def key_from(source: Source, fetched: Any) -> Any:
    """It must not be asked about an element past the count, on which a user's function might fail."""
    if source.key is None:
        return fetched
    return source.key(fetched, *source.args)


def key_at(source: Source, index: Any) -> Any:
    """For a width of 1."""
    if source.keys is None:
        return key_from(source, source.values[index])
    return source.keys[index]


def visit_keys(source: Source, first: Any, stop: Any, threads: int, thread: Any, visit: Any) -> None:
    """Shares a span that starts with a chunk among a workgroup, with four loads in flight."""
    width = source.width

    def at(chunk: Any) -> Any:
        return keys_at(source, chunk)

    for start in range(first // width + thread, (stop - 1) // width + 1, 4 * threads):
        a, b, c, d = start, start + threads, start + 2 * threads, start + 3 * threads
        for chunk, keys in zip((a, b, c, d), (at(a), at(b), at(c), at(d)), strict=True):
            for k in upto(width):
                if u32(chunk * width + k) < u32(stop):
                    visit(key_from(source, keys[k]))


def unchanged(value: Any) -> Any:
    return value
