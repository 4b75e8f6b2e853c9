"""An operation's input: elements with their keys, of which a count may say how many exist."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from treadle.lang import i32, u32
from treadle.lang import workgroups as wg
from treadle.lang.bundles import bundle
from treadle.ops.algorithms.passes import Argument, Dense, passed, view
from treadle.ops.elements import element_of, is_passed_by_value


@bundle
class Source(NamedTuple):
    """The input as a kernel takes it."""

    values: Any
    keys: Any
    """An array beside the values, or None. Both are in chunks of `width` elements."""
    function: Any
    """The user's function, which gives the key of a value or combines two values, or None."""
    capacity: Any
    header: Any
    """An array that holds the count, or None."""
    width: int
    rows: Any
    """If the keys are indices that may count from the end, the length of what they index. Otherwise None."""


class Items(NamedTuple):
    """The input as an algorithm takes it: the elements along the first axis of `values`."""

    values: Dense
    keys: Dense | None = None
    header: Dense | None = None
    function: Any = None
    key: Any = None
    """The dtype of a key."""
    rows: Argument | None = None

    @property
    def capacity(self) -> int:
        return self.values.shape[0]

    @property
    def itemsize(self) -> int:
        return self.values.dtype.itemsize * math.prod(self.values.shape[1:])

    @property
    def widest(self) -> int:
        """How many elements a GPU can load at once."""
        sizes = (self.itemsize, 1 if self.keys is None else self.keys.dtype.itemsize)
        return min(4 if size in (1, 4) else 2 if size == 8 else 1 for size in sizes)

    def source(self, width: int = 1) -> Source:
        name, shape, dtype = values = self.values
        by_value = is_passed_by_value(dtype, shape[1:])
        viewed = values.rows(width) if by_value else view(name, element_of(dtype), shape)
        keys = self.keys and self.keys.rows(width)
        return Source(viewed, keys, self.function, passed(self.capacity), self.header, width, self.rows)


def length_of(source: Source) -> Any:
    if source.header is None:
        return source.capacity
    return i32(min(u32(source.header[0]), u32(source.capacity)))


def span_of(source: Source, span: Any) -> Any:
    """Returns where this workgroup's elements start and stop, if each workgroup takes `span` of them."""
    first, length = wg.group_id().x * span, length_of(source)
    # The outer `min` changes nothing, but proves every index in range.
    return first, min(first + min(length - first, span), length)


def clamped(index: Any, array: Any) -> Any:
    """Clamps an index so that it needs no check. It must be in range anyway, or its load must be unused."""
    return i32(min(u32(index), u32(len(array) - 1)))


def upto(width: int) -> Any:
    """Returns `range(width)` as a tuple, over which a loop is always unrolled."""
    return (0, 1, 2, 3) if width == 4 else (0, 1) if width == 2 else (0,)


def chunk_at(array: Any, chunk: Any, width: int) -> Any:
    """Loads the elements of a chunk, or those of the last chunk if this one lies past the end."""
    if width == 1:
        return (array[clamped(chunk, array)],)
    return array[clamped(chunk, array)]


def keys_at(source: Source, chunk: Any) -> Any:
    """Loads what `key_from` needs for a chunk. The two are apart so that loads can be issued early."""
    return chunk_at(source.values if source.keys is None else source.keys, chunk, source.width)


def key_from(source: Source, fetched: Any) -> Any:
    """Returns a loaded element's key. Never pass one past the count, on which a user's function may fail."""
    if source.rows is not None:
        # An index that is out of range stays as it is, for the error message.
        row = fetched + source.rows if fetched < 0 else fetched
        return fetched if row < 0 else row
    return fetched if source.function is None else source.function(fetched)


def key_at(source: Source, index: Any) -> Any:
    """Returns the key of one element, in a source whose width is 1."""
    return key_from(source, (source.values if source.keys is None else source.keys)[index])


def visit_keys(source: Source, first: Any, stop: Any, threads: int, thread: Any, visit: Any) -> None:
    """Calls `visit` on this thread's share of the keys from `first`, which starts a chunk, up to `stop`."""
    width = source.width

    def at(chunk: Any) -> Any:
        return keys_at(source, chunk)

    for start in range(first // width + thread, (stop - 1) // width + 1, 4 * threads):
        # Four loads are in flight at once.
        a, b, c, d = start, start + threads, start + 2 * threads, start + 3 * threads
        for chunk, keys in zip((a, b, c, d), (at(a), at(b), at(c), at(d)), strict=True):
            for k in upto(width):
                if u32(chunk * width + k) < u32(stop):
                    visit(key_from(source, keys[k]))
