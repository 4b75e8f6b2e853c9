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


class LoadedKernel:
    """A module's one entry. `dead_code` gets the call that unloads it, to make when no launch is running."""

    def __init__(
        self, context: DeviceContext, image: bytes, name: str, dead_code: list[tuple[str, int]]
    ) -> None:
        self._context, self._dead_code = context, dead_code
        self._module = context.make("cuModuleLoadData", image)
        self.function = context.make("cuModuleGetFunction", self._module, name.encode())

    def __del__(self) -> None:
        if hasattr(self, "_module"):
            self._dead_code.append(("cuModuleUnload", self._module))

    def capacity(self, invocations: int) -> int:
        """Returns how many workgroups of this size the device can run at once."""
        count = ffi.new("int *")
        self._context.call(
            "cuOccupancyMaxActiveBlocksPerMultiprocessor", count, self.function, invocations, 0
        )
        return int(count[0]) * self._context.multiprocessors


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
            (name,) = re.findall(r"^\.visible \.entry (\w+)", ptx, re.MULTILINE)
            found[ptx] = self._loaded[ptx] = LoadedKernel(self._context, image or b"", name, self._dead_code)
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
