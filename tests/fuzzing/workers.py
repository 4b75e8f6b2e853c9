"""Checks cases in a process of their own, so that a crash or a hang is a finding like any other."""

import faulthandler
import multiprocessing
import os
import signal
import time
import warnings
from typing import NamedTuple

from . import Discard, Fault

_CASES_PER_PROCESS = 500
"""Drivers keep some of what they compile, so a process is replaced before it grows large."""

_ENVIRONMENT = {
    # No case is seen twice, so caches of compiled code would only fill the disk.
    "TREADLE_CACHE_DIR": os.devnull,
    "MESA_SHADER_CACHE_DISABLE": "true",
    "__GL_SHADER_DISK_CACHE": "0",
    # Each core has a worker already. Three threads still split a long loop, and unevenly.
    "TREADLE_NUM_THREADS": "3",
    "LP_NUM_THREADS": "2",
}


class Result(NamedTuple):
    tiers: frozenset[str] = frozenset()
    covers: frozenset[str] = frozenset()
    fault: Fault | None = None
    discarded: str | None = None
    cpu_seconds: float = 0.0


def _result(check, source, tiers):
    # These import Treadle, which must wait until the process has its environment.
    from tests import verification

    from .comparison import unexpected

    verification.install()
    started = time.process_time()
    try:
        result = Result(*map(frozenset, check(source, tiers)))
    except Discard as discard:
        result = Result(discarded=str(discard))
    except Fault as fault:
        result = Result(fault=fault)
    except Exception as error:
        result = Result(fault=unexpected(None, error))
    return result._replace(cpu_seconds=time.process_time() - started)


def _serve(connection):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    # Shrinking tries much that makes no sense, such as an index into a number.
    warnings.simplefilter("ignore", SyntaxWarning)
    os.environ.update(_ENVIRONMENT)
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        connection.send(_result(*request))


class Worker:
    """A process that is started when it is needed, and again after it has died or been stopped."""

    def __init__(self):
        self._process = None
        self._served = 0

    def run(self, check, source, tiers, timeout):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send((check, source, tiers))
            if not self._connection.poll(timeout):
                self.close()
                return Result(fault=Fault(None, "a hang", f"There was no answer in {timeout} s."))
            result = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout)
            return Result(fault=Fault(None, "a crash", f"The process ended with code {self.close()}."))
        self._served += 1
        if self._served == _CASES_PER_PROCESS:
            self.close()
        return result

    def close(self):
        """Stops the process, and gives its exit code."""
        process, self._process, self._served = self._process, None, 0
        if process is None:
            return None
        process.kill()
        process.join()
        self._connection.close()
        return process.exitcode
