"""Measures memory, on Linux: the peak of one call on the CPU tier, and the growth over many calls."""

import gc
import re
from pathlib import Path

import treadle as td
from benchmarks.contests import Machine, rows_for, uniform
from benchmarks.rows import streaming
from benchmarks.rows.operations import integers
from treadle.backends.host import forget_spare_blocks


def resident_bytes(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(function, *arrays):
    """As a share of the input. A call on a part of it compiles first, and leaves little to reuse."""
    function(*(each[: len(each) // 64] for each in arrays))
    forget_spare_blocks()
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    function(*arrays)
    return (resident_bytes("VmHWM") - before) / sum(each.nbytes for each in arrays)


def growth_of(tier, name, calls):
    """In bytes, after a tenth as many calls have filled the pools."""
    with td.using(prefer=[tier]):
        *_, contest = rows_for(tier)[name](Machine(tier, is_small=True))
        side = contest.ours()
        side.seconds(calls // 10)
        gc.collect()
        before = resident_bytes()
        side.seconds(calls)
        return resident_bytes() - before


def main():
    n = 1 << 25
    with td.using(prefer=["cpu"]):
        x = uniform(n)
        peaks = {
            "saxpy": peak_of(lambda x, y: streaming.saxpy(2.0, x, y), x, x.copy()),
            "sum": peak_of(streaming.total, x),
            "sort": peak_of(td.sort_by, integers(n)),
            "argsort": peak_of(td.argsort, integers(n)),
        }
    for name, share in peaks.items():
        print(f"cpu: {name} of {n:,} elements needs {share:.1%} of its input besides, with its result")
    for adapter in td.adapters():
        if adapter.available and adapter.tier != "webgl2":
            for name, calls in (("call", 1_000_000), ("mlp", 10_000)):
                grown = growth_of(adapter.tier, name, calls)
                print(f"{adapter.tier}: {calls:,} steps of `{name}` add {grown / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
