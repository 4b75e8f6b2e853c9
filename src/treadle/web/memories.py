"""The buffers and canvases of a page, and what they hold at the start."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.backends.base import Bytes
from treadle.backends.gpu.interface import capacity_for
from treadle.backends.webgpu.code import (
    ARGUMENT_BYTES,
    FAULT_WORDS,
    OWN_SCALARS,
    TEMPORARY_WORDS,
)
from treadle.recording.portable import PlannedCall
from treadle.render.pixels import Depths, Pixels
from treadle.runtime import host_arrays, queue
from treadle.runtime.storage import Storage


class Memories:
    """Commands refer to each by a number, which is its place in `described`."""

    def __init__(self, plan: PlannedCall) -> None:
        graph = plan.recording.graph
        self._given = dict(zip(graph.arguments, plan.invocation.arrays, strict=True))
        self._outputs = set(graph.outputs)
        self._numbers: dict[int, int] = {}
        own = (4 * (FAULT_WORDS + TEMPORARY_WORDS), 0, ARGUMENT_BYTES)
        self.described: list[dict[str, Any]] = [{"bytes": capacity_for(nbytes)} for nbytes in own]
        """The first three are the device's own buffers, in the order of the `OWN_` constants."""
        self.contents = bytearray()

    def reserve(self, own: int, nbytes: int) -> None:
        described = self.described[self.number_of(own)]
        described["bytes"] = max(described["bytes"], capacity_for(nbytes))

    def number_of(self, array: Storage | host_arrays.HostArray | int) -> int:
        """An argument has the same number as the array that stood in for it while recording."""
        if isinstance(array, int):
            return array - OWN_SCALARS
        array = self._given.get(array, array) if isinstance(array, Storage) else array
        if isinstance(array, Depths) and id(array) not in self._numbers:
            self._numbers[id(array)] = len(self.described)
            self.described.append({"width": array.width, "height": array.height, "isDepth": True})
        if id(array) not in self._numbers:
            itemsize = array.itemsize if isinstance(array, Storage) else host_arrays.row_bytes(array)
            described = (
                {"width": array.width, "height": array.height}
                if isinstance(array, Pixels)
                else {"bytes": capacity_for(array.nbytes, itemsize)}
            )
            self._numbers[id(array)] = len(self.described)
            self.described.append(described | self._stored(self._bytes_of(array)))
        return self._numbers[id(array)]

    def _bytes_of(self, array: Storage | host_arrays.HostArray) -> Bytes:
        if not isinstance(array, Storage):
            return host_arrays.bytes_of(host_arrays.dense(array))
        if array in self._outputs or (array.is_blank and not array.valid):
            return np.empty(0, np.uint8)
        array.read_into(data := np.empty(array.nbytes, np.uint8))
        queue.raise_marked(array.mark)
        return data

    def _stored(self, data: Bytes) -> dict[str, Any]:
        """Adds the data to `contents` and says where it is, unless it is one word over and over."""
        words = np.concatenate([data, np.zeros(-len(data) % 4, np.uint8)]).view("<u4")
        if not words.any():
            return {}
        if (words == words[0]).all():
            return {"words": len(words), "repeated": int(words[0])}
        start = len(self.contents)
        self.contents += words.data
        return {"words": len(words), "start": start}
