"""Has the driver compile PTX for the device, keeps the result in the disk cache, and loads it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from weakref import WeakValueDictionary

from treadle import cache
from treadle.backends.cuda.api import DeviceContext, address_of, ffi
from treadle.backends.host import thread_count
from treadle.errors import Declined

_ERROR_LOG, _ERROR_LOG_BYTES, _PTX = 5, 6, 1
_LOCAL_BYTES = 3
_ENTRY = re.compile(r"^\.visible \.entry (\w+)", re.MULTILINE)
_BOUND = re.compile(r"^\.maxntid (\d+).*", re.MULTILINE)
_SHORTEST_CROWDED = 30_000
"""A kernel whose PTX is shorter does not use enough registers to crowd other workgroups out."""
_ENOUGH_INVOCATIONS, _BEARABLE_SPILL = 768, 128


class LoadedKernel:
    """A module's one entry. `dead_code` gets the call that unloads it, to make when no launch is running."""

    def __init__(
        self, context: DeviceContext, image: bytes, ptx: str, dead_code: list[tuple[str, int]]
    ) -> None:
        self._context, self._dead_code = context, dead_code
        self._module = context.make("cuModuleLoadData", image)
        self.function = context.make("cuModuleGetFunction", self._module, _ENTRY.findall(ptx)[0].encode())

    def __del__(self) -> None:
        if hasattr(self, "_module"):
            self._dead_code.append(("cuModuleUnload", self._module))

    def resident(self, invocations: int) -> int:
        """Returns how many workgroups of this size a multiprocessor can run at once."""
        name = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        self._context.call(name, count := ffi.new("int *"), self.function, invocations, 0)
        return int(count[0])

    def local_bytes(self) -> int:
        self._context.call("cuFuncGetAttribute", size := ffi.new("int *"), _LOCAL_BYTES, self.function)
        return int(size[0])


class KernelLoader:
    def __init__(self, context: DeviceContext, dead_code: list[tuple[str, int]]) -> None:
        self._context, self._dead_code = context, dead_code
        self._loaded: WeakValueDictionary[str, LoadedKernel] = WeakValueDictionary()

    def load(self, modules: Sequence[str]) -> list[LoadedKernel]:
        """Raises `Declined`."""
        found = {ptx: self._loaded.get(ptx) for ptx in modules}
        images = {ptx: cache.load(self._key(ptx)) for ptx, kernel in found.items() if not kernel}
        missing = [ptx for ptx, image in images.items() if image is None]
        for ptx, made in zip(missing, self._compile_all(missing), strict=True):
            cache.store(self._key(ptx), made)
            images[ptx] = made
        for ptx, image in images.items():
            found[ptx] = self._loaded[ptx] = LoadedKernel(self._context, image or b"", ptx, self._dead_code)
        return [self._loaded[ptx] for ptx in modules]

    def _key(self, ptx: str) -> str:
        return f"cubin sm_{self._context.capability} {self._context.version}\n{ptx}"

    def _compile_all(self, modules: Sequence[str]) -> list[bytes]:
        if len(modules) < 2 or thread_count() < 2:
            return list(map(self._compile, modules))
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(thread_count(), "treadle-compile", self._context.enter) as pool:
            return list(pool.map(self._compile, modules))

    def _compile(self, ptx: str) -> bytes:
        """While one workgroup waits at a barrier, only another can keep the multiprocessor busy.

        Left alone, the assembler takes so many registers that few fit. So it is asked to make room for one
        more, and that is kept unless it spills much.
        """
        image, bound = self._assemble(ptx), _BOUND.search(ptx)
        if len(ptx) < _SHORTEST_CROWDED or "bar.sync" not in ptx or not bound:
            return image
        free, size = LoadedKernel(self._context, image, ptx, self._dead_code), int(bound[1])
        if (wanted := free.resident(size) + 1) * size > _ENOUGH_INVOCATIONS:
            return image
        other = self._assemble(_BOUND.sub(rf"\g<0>\n.minnctapersm {wanted}", ptx))
        tight = LoadedKernel(self._context, other, ptx, self._dead_code)
        is_bearable = tight.local_bytes() <= free.local_bytes() + _BEARABLE_SPILL
        return other if is_bearable and tight.resident(size) >= wanted else image

    def _assemble(self, ptx: str) -> bytes:
        context, log, text = self._context, ffi.new("char[4096]"), ptx.encode()
        options = ffi.new("int[]", [_ERROR_LOG, _ERROR_LOG_BYTES])
        values = ffi.new("handle[]", [address_of(log), len(log)])
        context.call("cuLinkCreate_v2", len(options), options, values, linker := ffi.new("handle *"))
        try:
            image, size = ffi.new("char **"), ffi.new("size_t *")
            status = context.status(
                "cuLinkAddData_v2", linker[0], _PTX, text, len(text) + 1, b"treadle", 0, ffi.NULL, ffi.NULL
            ) or context.status("cuLinkComplete", linker[0], image, size)
            if status and (complaint := ffi.string(log).decode(errors="replace").strip()):
                raise Declined(f"NVIDIA's compiler refuses it: {complaint}")
            if status:
                context.fail("cuLinkAddData", status)
            return bytes(ffi.buffer(image[0], size[0]))
        finally:
            context.status("cuLinkDestroy", linker[0])
