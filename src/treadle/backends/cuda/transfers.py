"""Copies between ordinary host memory and the device, through pinned memory and on several threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from treadle.backends.base import Bytes, Download
from treadle.backends.cuda.api import STREAM, DeviceContext
from treadle.backends.cuda.memory import PinnedBlock
from treadle.backends.cuda.stream import CudaStream, until
from treadle.backends.host import address_of, copy_bytes
from treadle.locks import uninterrupted

_INLINE_BYTES = 64 << 10
"""The driver puts an upload of up to this size among its commands, and does not wait."""
_PIECE_BYTES, _FIRST_TOUCHERS = 64 << 20, 16
"""A download mostly waits for the pages of a new array, which many threads can fault in at once."""
_SMALLEST_RING = 1 << 20
_NON_BLOCKING = 1


class Transfers:
    """Pieces pass through a ring of pinned memory, so that host and device can each copy one at a time."""

    def __init__(self, context: DeviceContext, stream: CudaStream) -> None:
        self._context, self._stream = context, stream
        self._ring: PinnedBlock | None = None
        self._next = 0
        self._busy: deque[tuple[int, int, int]] = deque()
        """The start and the end of each piece that the device may be copying, and the event that follows."""
        self._side = 0

    def _reserve(self, nbytes: int) -> tuple[PinnedBlock, int]:
        """Returns the ring and a place in it. That is never in use for the piece before."""
        if not self._ring or 4 * nbytes > len(self._ring.data):
            until(lambda: all(self._stream.has_passed(event) for *_, event in self._busy))
            self._replace_ring(max(4 << (nbytes - 1).bit_length(), _SMALLEST_RING))
        assert self._ring
        start = self._next if self._next + nbytes <= len(self._ring.data) else 0
        while any(first < start + nbytes and start < last for first, last, _ in self._busy):
            until(lambda: self._stream.has_passed(self._busy[0][2]))
            self._stream.retire(self._busy.popleft()[2])
        self._next = start + nbytes + 255 & ~255
        return self._ring, start

    @uninterrupted
    def _replace_ring(self, nbytes: int) -> None:
        old, self._ring, self._next = self._ring, PinnedBlock(self._context, nbytes), 0
        if old:
            old.free()

    def _enqueue(self, name: str, target: int, source: int, start: int, nbytes: int, stream: int) -> int:
        try:
            self._context.call(name, target, source, nbytes, stream)
        finally:
            self._busy.append((start, start + nbytes, event := self._stream.fence(stream)))
        return event

    def upload(self, address: int, data: Bytes) -> None:
        if 0 < len(data) <= _INLINE_BYTES:
            self._context.call("cuMemcpyHtoDAsync_v2", address, address_of(data), len(data), STREAM)
            return
        for done in range(0, len(data), _PIECE_BYTES):
            piece = data[done : done + _PIECE_BYTES]
            ring, start = self._reserve(len(piece))
            copy_bytes(ring.data[start : start + len(piece)], piece)
            self._enqueue(
                "cuMemcpyHtoDAsync_v2", address + done, ring.address + start, start, len(piece), STREAM
            )

    def download(self, address: int, out: Bytes, stream: int = STREAM) -> None:
        arriving: list[tuple[int, Bytes, Bytes]] = []
        for done in range(0, len(out), _PIECE_BYTES):
            piece = out[done : done + _PIECE_BYTES]
            ring, start = self._reserve(len(piece))
            target = ring.address + start
            event = self._enqueue("cuMemcpyDtoHAsync_v2", target, address + done, start, len(piece), stream)
            arriving.append((event, piece, ring.data[start : start + len(piece)]))
            if len(arriving) > 1:
                self._collect(*arriving.pop(0))
        for each in arriving:
            self._collect(*each)

    def _collect(self, event: int, piece: Bytes, staged: Bytes) -> None:
        until(lambda: self._stream.has_passed(event))
        copy_bytes(piece, staged, _FIRST_TOUCHERS)
        while self._busy and self._stream.has_passed(self._busy[0][2]):
            self._stream.retire(self._busy.popleft()[2])

    def later(self, snapshot: int, free: Callable[[], None]) -> Download:
        """Returns a download of memory that nothing will write again. `free` must be safe in a finaliser."""
        self._side = self._side or self._context.make("cuStreamCreate", _NON_BLOCKING)
        # In a stream of its own, the copy need not wait for what has been queued since.
        return _LaterDownload(self._stream, lambda out: self.download(snapshot, out, self._side), free)


class _LaterDownload(Download):
    def __init__(self, stream: CudaStream, fetch: Callable[[Bytes], None], free: Callable[[], None]) -> None:
        self._stream, self._fetch, self._free = stream, fetch, free
        self._event = stream.fence()

    def __del__(self) -> None:
        self._free()
        if hasattr(self, "_event"):
            self._stream.retire(self._event)

    def ready(self) -> bool:
        return self._stream.has_passed(self._event)

    def finish(self, out: Bytes) -> None:
        until(self.ready)
        self._fetch(out)
