"""The interface between the runtime and a tier. The runtime holds its lock whenever it calls a driver."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from treadle import ir
from treadle.errors import Declined
from treadle.locks import uninterrupted
from treadle.target import Limits, Target

if TYPE_CHECKING:
    from treadle.backends.drawing.painter import Painter
    from treadle.compiler.analysis.known import Known
    from treadle.compiler.draws import DrawCompiler, DrawLaunch

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
"""A flat, contiguous array of bytes."""
OtherStreams = Callable[[], Iterable[int | None]]
"""Gives the streams in which another library now works, and None if it may use one that it does not tell."""
_GPU_NODES = ("dri", "nvidia", "dxg", "mali", "kgsl")
"""The prefixes of the names in /dev through which Linux reaches a GPU. `dxg` is the one under Windows."""


class Counters:
    """Counts that only grow. A report is the difference between two moments."""

    submissions = 0
    uploads = 0
    readbacks = 0
    peeks = 0
    skipped = 0
    """Dispatches that were left out because a peek showed that their loop had ended."""
    is_timing = False
    """Whether a device that is opened now should time its passes."""


WHOLE_LOOP = -1
"""The label of a lap that covers all the trips of a program's loop."""


@dataclass
class Lap:
    """The time that one pass took."""

    label: int | None
    """In a program, the label of the loop that ran."""
    clock: str
    seconds: float | None = None
    """The duration, which is None until the device has reported."""


class Allocation:
    """An array's memory on one tier."""

    nbytes: int
    handle: Any
    """What a launch is passed for this memory, such as its address."""


class PendingFault:
    """The outcome of a call that is still queued. `code` is None until the device has reported."""

    __slots__ = ("code", "driver", "error")

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.code: int | None = None
        self.error: Exception | None = None
        """What kept the driver from running the call. It is set before `code`."""


class DeviceNumber:
    """A number in a device's memory. Its place is free again once nothing refers to it."""

    __slots__ = ("_free", "address", "driver", "type")

    def __init__(self, driver: Driver, address: int, type: ir.ScalarType, free: list[int]) -> None:
        self.driver = driver
        self.address = address
        self.type = type
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.address)


class GatedArgument(NamedTuple):
    """A NumPy array or a number, as a gate is to expect it."""

    value: Any
    """Any later one must have its class, and an array its shape and dtype."""
    position: int
    """Where its address or its number stands among a launch's arguments."""
    type: ir.ScalarType | None = None
    """That of a number's parameter."""
    flags: int = 0
    """NumPy's flags that an array must have."""
    writes: bool = False


class Gate(NamedTuple):
    enter: Callable[..., bool | None]
    """Takes a call's arguments. Gives None if they are not as expected, and else whether it ran soundly."""
    outcome: Callable[[], tuple[Any, ...]]


class Launch(NamedTuple):
    """Loaded code, and what a report says about it."""

    run: Callable[..., tuple[Any, ...]]
    """Takes a handle for each buffer, then a number for each parameter (an address, for one on the device).

    It gives a fault for each call (0, a site's code, which may be an `ir.Fault`, or a `PendingFault`), then
    each result (a number or a `DeviceNumber`).
    """
    dispatches: int = 0
    workgroup: int | None = None
    indirect: bool = False
    loops: Mapping[int, tuple[int, bool]] | None = None
    """The workgroup size of each labelled loop, and whether it is launched indirectly."""
    groups: Sequence[Any] = ()
    """For a program, the groups of calls that a report lists."""
    labels: Sequence[int] = ()
    """The label of each of those groups' loops."""
    submissions: int = 0
    """On a tier that starts each launch at once, and so does not count submissions as it makes them."""
    gate: Callable[[Sequence[GatedArgument], Sequence[Any]], Gate] | None = None
    """If the tier has gates, it makes one from a call's arguments and from what that passed to `run`."""


class Code(Protocol):
    """What a tier runs, as plain data that the disk cache can store. Only that tier's driver looks inside."""

    @property
    def uses(self) -> tuple[int, ...]:
        """The positions of the parameters whose numbers `Driver.load` reads."""


class Compilation(ABC):
    """A function on its way to one tier's code. It holds IR, and so lives in memory only."""

    @abstractmethod
    def code(self, known: Known) -> Code:
        """Returns the code for a call's numbers, and notes in `known` what it assumed. Raises `Declined`."""


class Download:
    """A read of an array as it was when the read began. This base class is one that has finished."""

    def __init__(self, data: Bytes) -> None:
        self._data = data

    def ready(self) -> bool:
        return True

    def finish(self, out: Bytes) -> None:
        """Waits for the bytes and copies them to `out`. It may be called only once."""
        out[:] = self._data


ON_LOSS: list[Callable[[], None]] = []
"""Called whenever a driver has been lost, so that each part of the runtime lets go of it."""


class Driver(ABC):
    """An open device of one tier. Its methods take effect in the order of the calls, perhaps later."""

    name: str
    description: str
    target: Target
    is_software = False
    """Whether it imitates a GPU on the CPU, so that the CPU tier is faster."""
    fuses = False
    """Whether it compiles several calls as one function."""
    runs_in_order = False
    """Whether it takes a loop whose iterations must run one after another."""
    loops_natively = False
    """Whether a program's loop costs only the iterations that run, with no help from the host."""
    keeps_numbers = False
    """Whether a launch leaves its results on the device, as `DeviceNumber`s."""
    shares_host_memory = False
    """Whether a handle is an address in this process, and a launch has ended when it returns.

    Such a tier works on NumPy's arrays in place, and moving an array to it counts as no transfer.
    """
    has_timestamps = False
    """Whether its device can time each pass by its own clock."""
    laps: list[Lap] | None = None
    """If its device times passes, where it notes each one that it queues."""
    dlpack_device: tuple[int, int] | None = None
    """How DLPack names its device, if it can share memory there with other libraries."""
    _loss: str | None = None

    @property
    def identity(self) -> str:
        """Everything about the device and its libraries on which generated code depends."""
        return f"{self.name} {self.description}"

    @property
    def loss(self) -> str | None:
        """Why its device and everything on it are gone for good, if they are."""
        return self._loss

    @uninterrupted
    def lose(self, reason: str) -> None:
        if not self._loss:
            self._loss = reason
            for react in ON_LOSS:
                react()

    def abandon(self, reason: str) -> None:
        """Gives the device up as `lose` does, but frees nothing on it, since that might block."""
        self.lose(reason)

    @abstractmethod
    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Compilation:
        """Starts to compile, or raises `Declined`. `on_device` is empty unless the driver `keeps_numbers`."""

    @abstractmethod
    def load(self, code: Code, numbers: Sequence[Any]) -> Launch:
        """Makes the code ready to run, with no use of the compiler. Raises `Declined`.

        `numbers` has an entry for each parameter, of which only those at `code.uses` are read.
        """

    def compile_draw(self, draw: DrawCompiler) -> list[DrawLaunch]:
        """Returns the draw's code, after that of a kernel of checks if it needs one. Raises `Declined`."""
        raise Declined("it cannot draw")

    @property
    def painter(self) -> Painter | None:
        """What holds the tier's canvases, unless they are arrays like any other."""
        return None

    @abstractmethod
    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        """Returns new memory with unspecified contents. Raises `MemoryError`."""

    @abstractmethod
    def release(self, allocation: Allocation) -> None:
        """Frees the memory once the calls that are already queued no longer need it."""

    @abstractmethod
    def upload(self, allocation: Allocation, data: Bytes) -> None:
        """Copies the bytes to the device. The caller may change `data` as soon as this returns."""

    @abstractmethod
    def download(self, allocation: Allocation, out: Bytes) -> None: ...

    @abstractmethod
    def copy(self, source: Allocation, target: Allocation) -> None: ...

    @abstractmethod
    def fill(self, allocation: Allocation, pattern: bytes) -> None:
        """Repeats the pattern, whose length divides the allocation's."""

    def entry_target(self, limits: Limits) -> Target | None:
        """Returns what an entry is told about the device, or None if the tier runs no entries."""
        return None

    @property
    def is_gathering(self) -> bool:
        """Whether it holds commands that only `submit` would start."""
        return False

    def storage_bindings(self, limits: Limits) -> int | None:
        """Returns how many arrays one dispatch may use, or None if there is no limit."""
        return None

    def begin_download(self, allocation: Allocation) -> Download:
        data = np.empty(allocation.nbytes, np.uint8)
        self.download(allocation, data)
        return Download(data)

    def read_numbers(self, numbers: Sequence[DeviceNumber]) -> list[ir.Number]:
        raise TypeError(f"the {self.name} tier keeps no numbers on its device")

    def borrow(self, address: int, nbytes: int, owner: object, layout: Sequence[int]) -> Allocation:
        """Wraps another library's memory. Releasing it keeps `owner` alive until what is queued has run.

        `layout` is empty, or has the extents and then the strides of a buffer with `ir.Strides`.
        """
        raise TypeError(f"the {self.name} tier cannot use another library's memory")

    def keep_order(self, allocation: Allocation, streams: OtherStreams) -> None:  # noqa: B027
        """Until the memory is released, orders the work on it with that of another library that uses it."""

    def hand_over(self, stream: int | None) -> None:  # noqa: B027 - a tier may have no streams
        """Makes another library's stream, as DLPack numbers those, wait for all that is queued."""

    def hold(self, owner: object) -> None:  # noqa: B027 - a tier that runs each call at once need not
        """Keeps an object alive until what is queued has run."""

    @property
    def is_holding(self) -> bool:
        """Whether it keeps another library's memory alive, which only `poll` or `wait` lets go of."""
        return False

    def trim(self) -> None:  # noqa: B027 - a tier may keep nothing
        """Gives back the free memory that it keeps for reuse."""

    def submit(self) -> None:  # noqa: B027 - a tier that runs each call at once has nothing to do
        """Starts whatever is queued."""

    def poll(self) -> None:  # noqa: B027 - likewise
        """Takes note, without waiting, of what has finished."""

    def wait(self) -> None:  # noqa: B027 - likewise
        """Returns once all that is queued has run, and every `PendingFault` has its code."""


class TransferCosts(NamedTuple):
    """What placement reckons with for a GPU. docs/runtime.md says how it was measured."""

    upload_rate: float = 10.6e9
    download_rate: float = 5.8e9
    """Both are in bytes a second, from and to ordinary memory."""
    launch_seconds: float = 5e-6
    read_seconds: float = 110e-6


class Backend(ABC):
    """One tier's entry in the registry. Its methods import the rest of the tier only when they need it."""

    name: str
    library: str
    """The package to install if opening the tier fails with an `ImportError`."""
    survives_fork = False
    """Whether a forked child can use the tier although its parent has opened a GPU."""
    has_workgroups = False
    """Whether it runs entries with shared memory and barriers."""
    has_ordinals = False
    """Whether the user chooses among its devices by number."""
    draws = True
    dlpack_types: tuple[int, ...] = ()
    """DLPack's kinds of device whose memory it uses in place."""
    costs = TransferCosts()

    @abstractmethod
    def open(self) -> Driver:
        """Loads the tier's libraries and opens its best device. Raises `Declined` if there is none."""

    def open_at(self, ordinal: int) -> Driver:
        """As `open`, for the device of this number if the tier `has_ordinals`."""
        return self.open()

    def look(self, ordinal: int) -> Driver | None:
        """Returns a driver that describes the device and compiles for it, if there is a way to find that out
        which spares the process the effects of opening it. Raises `Declined`."""
        return None

    @abstractmethod
    def source(self, function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
        """Returns the text of the function's code, for people to read. Raises `Declined`.

        With None as the driver, this is the code for a device that has every feature.
        """

    def may_have_hardware(self) -> bool:
        """False if the tier can at best be imitated in software here. It loads no library to find out."""
        return _may_have_gpu()

    def is_started(self) -> bool:
        """Whether the tier's library may have started threads, perhaps for other code than Treadle."""
        return False


@functools.cache
def _may_have_gpu() -> bool:
    try:
        return sys.platform != "linux" or any(name.startswith(_GPU_NODES) for name in os.listdir("/dev"))
    except OSError:
        return True


@contextlib.contextmanager
def quiet_probing() -> Iterator[None]:
    """Silences stderr, where graphics libraries complain of displays that a headless machine lacks."""
    try:
        sys.stderr.flush()
        saved = os.dup(2)
    except (AttributeError, OSError, ValueError):
        yield
        return
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
