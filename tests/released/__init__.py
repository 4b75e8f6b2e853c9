"""What a released Treadle computed and saved, which every later one must reproduce.

A case is a function of a tier's name that uses only public names and returns numbers and arrays. `bits.json`
holds what each case gave and the tiers that took it, and `plans/` holds `.trdl` files. Only
`python -m tests.released.freeze COMMIT` writes them. Add cases freely, but never edit one to make it pass.
"""

import json
from pathlib import Path

import treadle as td
from tests.released import kernels, maths, operations, programs, saved, solvers, tensors, widths
from tests.released.fingerprints import fingerprints

BITS = Path(__file__).with_name("bits.json")

CASES = {
    f"{module.__name__.rpartition('.')[2]}.{name}": case
    for module in (kernels, widths, maths, operations, programs, solvers, tensors, saved)
    for name, case in module.cases.items()
}


def frozen():
    return json.loads(BITS.read_text(encoding="utf-8"))


def outcome(name, tier):
    with td.using(prefer=[tier]):
        return fingerprints(CASES[name](tier))
