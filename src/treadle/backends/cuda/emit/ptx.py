"""Turns a kernel's LLVM IR into PTX. It needs no GPU."""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import Any

import llvmlite.binding as llvm

from treadle import cache
from treadle.backends.cuda.emit.harden import hardened, without_tests_against_zero
from treadle.backends.llvm import modules
from treadle.locks import LOCK, uninterrupted

_LEVEL = 2
_MOST_BRANCHES = 800
"""That level takes time in the square of a kernel's branches, so a kernel with more gets the level below."""
_UPDATE = re.compile(r"\batom((?:\.relaxed\.\w+)?\.global\.(?:add|and|or|xor|min|max)\.\w+\s+)(%\w+), ")


def ptx_of(source: str, architecture: int) -> str:
    """The result is cached by the text, which functions and calls of other sizes often share."""
    key = f"PTX {modules.VERSIONS} {architecture} {_LEVEL} {_MOST_BRANCHES}\n{source}"
    with LOCK:
        if (text := cache.load(key)) is None:
            cache.store(key, text := _compile(source, architecture).encode())
    return _without_unused_replies(hardened(text.decode()))


def _without_unused_replies(ptx: str) -> str:
    """An update that returns no old value is a third faster. LLVM never emits one, nor does the driver."""
    uses = Counter(re.findall(r"%\w+", ptx))
    return _UPDATE.sub(lambda update: f"red{update[1]}" if uses[update[2]] == 1 else update[0], ptx)


@functools.cache
def _machine(architecture: int) -> Any:
    if modules.IS_OLD:
        llvm.initialize()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    # Every driver that Treadle accepts reads this version of PTX, and compiles it for any later GPU too.
    return target.create_target_machine(f"sm_{architecture}", "+ptx70", _LEVEL, codemodel="default")


@uninterrupted
def _compile(source: str, architecture: int) -> str:
    machine = _machine(architecture)
    level = _LEVEL - 1 if source.count(" br i1 ") > _MOST_BRANCHES else _LEVEL
    with modules.parsed(source, machine) as module:
        modules.optimise(module, machine, level, vectorise=False)
        if (text := str(module)) == (guarded := without_tests_against_zero(text)):
            return str(machine.emit_assembly(module))
    with modules.parsed(guarded, machine) as module:
        return str(machine.emit_assembly(module))
