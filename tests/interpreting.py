"""The IR's interpreter in the place of a device, so that any call, operation or program can run on it."""

import contextlib
from unittest import mock

import numpy as np

from treadle import ir
from treadle.backends.base import Compilation, Launch
from treadle.backends.cpu.driver import HostDriver
from treadle.backends.host import HostAllocation
from treadle.compiler.passes.legalise import library
from treadle.compiler.passes.trees import spell_trees
from treadle.ir.interpreter import interpret
from treadle.runtime.settings import overriding
from treadle.target import Target


class _Interpreted(Compilation):
    uses = ()

    def __init__(self, function):
        self._function = function

    def code(self, known):
        return self

    def run(self, *passed):
        count = len(self._function.buffers)
        results, failures = interpret(self._function, passed[:count], passed[count:], library)
        # After a failure nobody reads the results, and only then may one be unspecified.
        numbers = [0 if result is None and any(failures) else result.item() for result in results]
        return (*(_fault(failure) if failure else 0 for failure in failures), *numbers)


def _fault(failure):
    site = failure.site
    return ir.Fault(
        ir.U32.highest - site.order, site.packing.pack(*(each.item() for each in failure.numbers))
    )


class _Device(HostDriver):
    """It stands for WebGPU, which takes every entry. It gets each function after the shared passes."""

    name = "webgpu"
    description = identity = "the IR's interpreter"
    runs_in_order = shares_host_memory = False

    def compile(self, function, on_device, limits):
        return _Interpreted(spell_trees(function))

    def load(self, code, numbers):
        return Launch(code.run)

    def entry_target(self, limits):
        return Target(f64=True, i64=True, i64_atomics=True, subgroup_size=8).lowered(limits)

    def allocate(self, nbytes, itemsize, *, for_upload=False):
        """As on WebGPU, an operation may read the last 16 bytes whole."""
        storage = HostAllocation(0)
        storage.nbytes, storage.handle = nbytes, np.zeros(nbytes + 16, np.uint8)
        storage.data = storage.handle[:nbytes]
        return storage


_DEVICE = _Device()


@contextlib.contextmanager
def interpreted():
    """Runs the block's calls on the interpreter. Like a GPU, it declines a loop that must run in order."""
    # Its code is a live object, which the disk cache would refuse.
    with overriding({"prefer": ("webgpu",), "device": _DEVICE}), mock.patch("treadle.cache.put"):
        yield
