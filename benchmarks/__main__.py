"""Times Treadle beside its peers. A ratio is the best peer's time over ours, so above 1 Treadle is faster.

A spread is half the range between the quartiles. The exit status is 1 if Treadle failed or gave a wrong
result; a missed target or a missing peer does not change it.
"""

import argparse
import json
import os
import platform
import sys
import textwrap
import traceback
from pathlib import Path

import treadle as td
from benchmarks.contests import Machine, rows_for
from benchmarks.measure import measure
from benchmarks.report import HEADING, lines_of, record_of, summary_of

TIERS = ("cuda", "webgpu", "webgl2", "cpu")
LIBRARIES = ("treadle", "numpy", "scipy", "numba", "torch", "cupy", "jax", "wgpu", "llvmlite")


def choose(parser, options):
    adapters = {adapter.tier: adapter for adapter in td.adapters()}
    real = (
        tier for tier in ("cuda", "webgpu", "cpu") if adapters[tier].available and not adapters[tier].software
    )
    adapter = adapters[options.tier or next(real)]
    if not adapter.available:
        parser.error(f"this machine cannot run {adapter}")
    rows = rows_for(adapter.tier)
    for name in options.only or ():
        if not any(name in rows_for(tier) for tier in TIERS):
            parser.error(f"there is no row called {name!r}; this tier has {', '.join(rows)}")
        if name not in rows:
            print(f"The row {name} does not apply to {adapter.tier}.")
    return adapter, {name: rows[name] for name in options.only or rows if name in rows}


def versions():
    """Those of the libraries that the run has used."""
    used = (sys.modules.get(name) for name in LIBRARIES)
    return {module.__name__: str(module.__version__) for module in used if module}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--tier", choices=TIERS, help="default: the first of cuda, webgpu and cpu")
    parser.add_argument("--only", nargs="+", action="extend", metavar="NAME", help="the rows to run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample there")
    parser.add_argument("--small", action="store_true", help="use small sizes, to try the rows quickly")
    options = parser.parse_args(argv)
    adapter, rows = choose(parser, options)
    machine = Machine(adapter.tier, options.small or adapter.software)
    run = {
        "tier": adapter.tier,
        "adapter": adapter.name,
        "small": machine.is_small,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "rows": [],
    }
    print(adapter)
    if machine.is_small:
        reason = "This adapter imitates a GPU, so sizes" if adapter.software else "Sizes"
        print(f"{reason} are small, and no target applies.")
    print(HEADING, flush=True)
    has_failed = False
    for name, contests in rows.items():
        try:
            with td.using(prefer=[machine.tier]):
                for contest in contests(machine):
                    timings = measure(contest, machine)
                    has_failed |= timings[0].is_broken
                    run["rows"].append(record_of(name, contest, timings, machine))
                    print(*lines_of(run["rows"][-1]), sep="\n", flush=True)
        except Exception:
            has_failed = True
            print(f"{name:<11} failed:\n{traceback.format_exc()}", flush=True)
        if summary := summary_of(
            [each for each in run["rows"] if each["row"] == name and each["mean_target"]]
        ):
            print(textwrap.fill(summary, 100), flush=True)
        if options.json:
            # After every row, so that a run that is cut short leaves what it has.
            options.json.write_text(json.dumps(run | {"versions": versions()}, indent=1) + "\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
