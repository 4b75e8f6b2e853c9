"""Verifies the IR after every pass. `conftest.py` switches it on, and so can any script: call `install()`.

Every pass ends by making an `ir.Function`. So that is where the verifier is attached, and a new pass needs no
line here. Users run none of this.
"""

import contextlib
import functools
import sys

from treadle import ir
from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.cuda.emit.kernel import KernelEmitter
from treadle.backends.gpu.memory import FAULT_BASE
from treadle.backends.shaders.clike import CLikeEmitter
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.compiler.proofs import RoutineProver
from treadle.ir.verify import MalformedError, verify, verify_part

_logs = []


@contextlib.contextmanager
def functions_made():
    """Gives a list, to which each function that is verified in the block is added."""
    _logs.append(made := [])
    try:
        yield made
    finally:
        _logs.pop()


def _verify_but_for_bindings(function):
    """A shader does not list the device's own buffers. Nor need it list what every shader is given."""
    for thing in verify_part(function):
        if not isinstance(thing, ir.Buffer) and thing not in (FAULT_BASE, OPAQUE_ZERO):
            raise MalformedError(f"{thing!r} is out of scope")


def _made(function):
    verify_part(function)
    for log in _logs:
        log.append(function)


def _check_argument(consumer, check):
    """A function may be built in steps, but it must be whole by the time that this class takes it."""
    construct = consumer.__init__

    @functools.wraps(construct)
    def checked(self, function, *args, **kwargs):
        check(function)
        construct(self, function, *args, **kwargs)

    consumer.__init__ = checked


@functools.cache
def install():
    construct = ir.Function.__init__

    @functools.wraps(construct)
    def constructed(function, *args, **kwargs):
        construct(function, *args, **kwargs)
        # A file may hold anything. The loader verifies what it has read, and must be the one to refuse it.
        if sys._getframe(1).f_globals["__name__"] != "treadle.artifact.code":
            _made(function)

    ir.Function.__init__ = constructed
    _check_argument(RoutineProver, lambda routine: _verify_but_for_bindings(routine.function))
    _check_argument(LlvmModule, verify)
    _check_argument(CLikeEmitter, _verify_but_for_bindings)
    _check_argument(KernelEmitter, _verify_but_for_bindings)
