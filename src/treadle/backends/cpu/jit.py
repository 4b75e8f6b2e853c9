"""Compiles LLVM IR to object code, and loads object code into this process.

Ctrl-C is held back during every use of llvmlite, whose objects cannot be freed if they are only half built.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from treadle import cache
from treadle.backends.cpu.layouts import Machine
from treadle.backends.llvm import modules
from treadle.locks import LOCK, uninterrupted

_QUICK_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate")


class Effort(IntEnum):
    """How hard LLVM tries, as its optimisation level. Every step adds to the time of a first call."""

    NONE = 0
    QUICK = 1
    """Enough for a flat loop, which the emitter has already vectorised."""
    THOROUGH = 2
    """Also vectorises serial loops, and unrolls them, which turns small local arrays into registers."""


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str
    machine: Machine


@functools.cache
@uninterrupted
def host() -> Host:
    with LOCK:
        if modules.IS_OLD:
            llvm.initialize()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:
            # LLVM cannot list them on some systems, and then goes by the processor's name.
            features = ""
        present = set(features.split(","))
        avx512 = {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"} <= present
        avx2 = {"+avx2", "+fma"} <= present
        name = llvm.get_host_cpu_name()
        machine = Machine(16 if avx512 else 8 if avx2 else 4, avx512, avx2, name.startswith("znver"))
        return Host(llvm.get_process_triple(), name, features, machine)


@functools.cache
def identity() -> str:
    """Names everything beside its source that object code depends on."""
    return f"{modules.VERSIONS}, {host()}"


def object_code(source: str, effort: Effort) -> bytes:
    """Compiles LLVM IR. The result is cached by the text, which calls with other sizes often share."""
    key = f"{identity()} {_QUICK_PASSES} {effort}\n{source}"
    with LOCK:
        code = cache.load(key)
        if code is None:
            cache.store(key, code := _compile(source, effort))
    return code


@uninterrupted
def load(
    objects: Iterable[bytes], names: Iterable[str], imports: Iterable[tuple[str, int | None]] = ()
) -> tuple[object, list[int]]:
    """Gives an object that keeps the code alive, and the addresses of the named functions.

    `imports` has the functions that the code calls. LLVM would end the process if it could not find one.
    """
    with LOCK:
        target = _target_machine(Effort.NONE)
        for name, address in imports:
            llvm.add_symbol(name, address)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
        for code in objects:
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine, list(map(engine.get_function_address, names))


@functools.cache
def resident_code(source: Callable[[], tuple[str, list[str]]], *names: str) -> list[int]:
    """Loads functions that are never freed. `source` gives their IR, and those of CPython that they call."""
    if (compiled := cache.fetch(key := (*names, identity()))) is None:
        text, imports = source()
        cache.put(key, compiled := (object_code(text, Effort.NONE), imports))
    code, imports = compiled
    found = ((name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value) for name in imports)
    engine, addresses = load([code], names, found)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return addresses


def _target_machine(effort: Effort) -> Any:
    triple, cpu, features, _ = host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=int(effort), jit=True)


@uninterrupted
def _compile(source: str, effort: Effort) -> bytes:
    target = _target_machine(effort)
    with modules.parsed(source, target) as module:
        if effort is not Effort.NONE:
            is_thorough = effort is Effort.THOROUGH
            only = () if is_thorough else _QUICK_PASSES
            modules.optimise(module, target, int(effort), vectorise=is_thorough, only=only)
        return bytes(target.emit_object(module))
