"""The part of NVIDIA's driver API that Treadle uses, and the context in which it calls that."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import cffi

from treadle.backends.cuda.discovery import DRIVER_LIBRARY, HIDDEN, require_capability, require_version
from treadle.errors import Declined, DeviceError

# Every handle is declared as an integer, which costs less to pass than a pointer object.
ffi = cffi.FFI()
ffi.cdef("""
    typedef uint64_t handle;
    typedef struct { int id; char padding[4]; int value; char rest[60]; } launch_attribute;
    typedef struct {
        unsigned groups[3], workgroup[3], shared_bytes;
        handle stream;
        launch_attribute *attributes;
        unsigned attribute_count;
    } launch_config;
    typedef struct {
        handle function;
        unsigned groups[3], workgroup[3], shared_bytes;
        void **arguments, **extra;
        handle kernel, context;
    } kernel_node;
    typedef struct { handle condition; int type; unsigned size; handle *bodies; handle context; } loop_node;
    typedef struct {
        int type, reserved[3];
        union { int64_t padding[30]; kernel_node kernel; loop_node loop; };
    } graph_node;
    typedef struct { int type, handle_types, location_type, device; char rest[72]; } pool_properties;

    int cuInit(unsigned);
    int cuDriverGetVersion(int *);
    int cuGetErrorString(int, const char **);
    int cuDeviceGetCount(int *);
    int cuDeviceGet(int *, int);
    int cuDeviceGetName(char *, int, int);
    int cuDeviceGetAttribute(int *, int, int);
    int cuDeviceTotalMem_v2(size_t *, int);
    int cuDevicePrimaryCtxRetain(handle *, int);
    int cuCtxGetCurrent(handle *);
    int cuCtxSetCurrent(handle);

    int cuMemPoolCreate(handle *, pool_properties *);
    int cuMemPoolSetAttribute(handle, int, uint64_t *);
    int cuMemPoolTrimTo(handle, size_t);
    int cuMemAllocFromPoolAsync(handle *, size_t, handle, handle);
    int cuMemFreeAsync(handle, handle);
    int cuMemAlloc_v2(handle *, size_t);
    int cuMemFree_v2(handle);
    int cuMemHostAlloc(handle *, size_t, unsigned);
    int cuMemHostGetDevicePointer_v2(handle *, handle, unsigned);
    int cuMemFreeHost(handle);
    int cuMemcpyHtoDAsync_v2(handle, handle, size_t, handle);
    int cuMemcpyDtoHAsync_v2(handle, handle, size_t, handle);
    int cuMemcpyDtoDAsync_v2(handle, handle, size_t, handle);
    int cuMemsetD8Async(handle, unsigned char, size_t, handle);
    int cuMemsetD32Async(handle, unsigned, size_t, handle);

    int cuStreamCreate(handle *, unsigned);
    int cuStreamQuery(handle);
    int cuStreamSynchronize(handle);
    int cuStreamIsCapturing(handle, int *);
    int cuStreamWaitEvent(handle, handle, unsigned);
    int cuEventCreate(handle *, unsigned);
    int cuEventRecord(handle, handle);
    int cuEventQuery(handle);
    int cuEventElapsedTime(float *, handle, handle);

    int cuLinkCreate_v2(unsigned, int *, handle *, handle *);
    int cuLinkAddData_v2(handle, int, const char *, size_t, const char *, unsigned, int *, handle *);
    int cuLinkComplete(handle, char **, size_t *);
    int cuLinkDestroy(handle);
    int cuModuleLoadData(handle *, const char *);
    int cuModuleUnload(handle);
    int cuModuleGetFunction(handle *, handle, const char *);
    int cuFuncGetAttribute(int *, int, handle);
    int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *, handle, int, size_t);
    int cuLaunchKernelEx(launch_config *, handle, void **, void **);

    int cuGraphCreate(handle *, unsigned);
    int cuGraphDestroy(handle);
    int cuGraphAddNode(handle *, handle, handle *, size_t, graph_node *);
    int cuGraphKernelNodeSetAttribute(handle, int, int *);
    int cuGraphConditionalHandleCreate(handle *, handle, handle, unsigned, unsigned);
    int cuGraphInstantiateWithFlags(handle *, handle, uint64_t);
    int cuGraphExecDestroy(handle);
    int cuGraphExecKernelNodeSetParams_v2(handle, handle, kernel_node *);
    int cuGraphLaunch(handle, handle);
""")

STREAM = 1
"""All work goes to the legacy default stream, which PyTorch and CuPy use too unless told otherwise."""
COOPERATIVE = 2
"""The launch attribute under which all of a kernel's workgroups run at once."""
NOT_READY = 600

_OUT_OF_MEMORY, _NOT_INITIALISED, _NO_DEVICE = 2, 3, 100
_FATAL = frozenset([4, 214, 700, 702, 709, 710, *range(714, 720), 999])
"""The errors after which a context is of no more use."""
_MULTIPROCESSORS, _MAJOR, _MINOR, _CAN_COOPERATE, _HAS_POOLS = 16, 75, 76, 95, 115


@functools.cache
def _library() -> Any:
    try:
        return ffi.dlopen(DRIVER_LIBRARY)
    except OSError:
        raise Declined(
            f"NVIDIA's driver ({DRIVER_LIBRARY}) cannot be loaded; install version 550 or later"
        ) from None


def address_of(data: Any) -> int:
    """Returns the address of what a cffi pointer or array holds."""
    return int(ffi.cast("uintptr_t", data))


class DeviceContext:
    """The primary context of one device, which other libraries in the process share. Raises `Declined`."""

    def __init__(self, ordinal: int, on_loss: Callable[[str], None]) -> None:
        self.library = library = _library()
        self.loss: str | None = None
        self._on_loss = on_loss
        version = self._ask("int", "cuDriverGetVersion")
        require_version(version)
        if (status := library.cuInit(0)) == _NO_DEVICE:
            raise Declined(HIDDEN)
        if status == _NOT_INITIALISED and sys.platform != "win32":
            raise Declined('CUDA was started before a fork; start processes with the "spawn" method')
        self._require(status)
        if ordinal >= (count := self._ask("int", "cuDeviceGetCount")):
            raise Declined(f"there is no CUDA device {ordinal}; set `cuda_device` below {count}")
        self._is_alone, self._current = count == 1, ffi.new("handle *")
        self.device = device = self._ask("int", "cuDeviceGet", ordinal)
        self._require(library.cuDeviceGetName(name := ffi.new("char[256]"), len(name), device))
        self.name, self.version = ffi.string(name).decode(errors="replace"), version
        attributes = (_MULTIPROCESSORS, _MAJOR, _MINOR, _CAN_COOPERATE, _HAS_POOLS)
        found = [self._ask("int", "cuDeviceGetAttribute", each, device) for each in attributes]
        self.multiprocessors, major, minor, self.can_cooperate, self.has_pools = found
        self.capability = require_capability(self.name, major, minor)
        self.memory_bytes = self._ask("size_t", "cuDeviceTotalMem_v2", device)
        self.handle = self._ask("handle", "cuDevicePrimaryCtxRetain", device)

    def _ask(self, type: str, name: str, *arguments: Any) -> int:
        self._require(getattr(self.library, name)(answer := ffi.new(f"{type} *"), *arguments))
        return int(answer[0])

    def _require(self, status: int) -> None:
        if status:
            raise Declined(f"NVIDIA's driver cannot open the device: {self._text_of(status)}")

    def _text_of(self, status: int) -> str:
        self.library.cuGetErrorString(status, text := ffi.new("char **"))
        return f"{ffi.string(text[0]).decode() if text[0] else 'an unknown error'} (CUDA error {status})"

    def require_device(self) -> None:
        if self.loss:
            raise DeviceError(self.loss)

    def status(self, name: str, *arguments: Any) -> int:
        """Calls a function in this context. A thread that had another context gets that back."""
        self.require_device()
        library = self.library
        library.cuCtxGetCurrent(self._current)
        if (current := self._current[0]) == self.handle:
            status: int = getattr(library, name)(*arguments)
            return status
        try:
            return int(library.cuCtxSetCurrent(self.handle) or getattr(library, name)(*arguments))
        finally:
            if current:
                library.cuCtxSetCurrent(current)

    def hopeful(self, name: str) -> Callable[..., int]:
        """Returns the quickest way to call a function. If that gives an error, `call` must try again.

        With one device, a thread has either this context or none, and then the call fails with no harm done.
        """
        return getattr(self.library, name) if self._is_alone else functools.partial(self.status, name)

    def enter(self) -> None:
        """Makes it the context of a thread of our own, which may then call while the lock's holder waits."""
        self.library.cuCtxSetCurrent(self.handle)

    def call(self, name: str, *arguments: Any) -> None:
        """Raises `MemoryError` or `DeviceError`."""
        if status := self.status(name, *arguments):
            self.fail(name, status)

    def make(self, name: str, *arguments: Any) -> int:
        """Calls a function that leaves a new handle in its first argument."""
        self.call(name, made := ffi.new("handle *"), *arguments)
        return int(made[0])

    def is_done(self, query: str, thing: int) -> bool:
        """Asks whether a stream or an event has finished."""
        if (status := self.status(query, thing)) not in (0, NOT_READY):
            self.fail(query, status)
        return not status

    def fail(self, name: str, status: int) -> NoReturn:
        if status == _OUT_OF_MEMORY:
            raise MemoryError(
                f"{self.name} is out of memory; destroy() what is no longer needed, or use less"
            )
        message = f"{name} failed on {self.name}: {self._text_of(status)}"
        if status in _FATAL:
            self._on_loss(message := f"{message}. CUDA cannot be used again until the process restarts")
        raise DeviceError(message)
