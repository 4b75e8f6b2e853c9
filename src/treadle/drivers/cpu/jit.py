"""LLVM IR to machine code in this process, by way of the disk cache."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from treadle import cache
from treadle.emit.llvm import Machine

# The emitter has already vectorised, and every further pass adds to the time of a first call.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate")
# Unrolling short loops turns small local arrays into registers.
_THOROUGH_LEVEL = 2

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child that was forked in the middle of a compilation would inherit LLVM's locks held.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str
    machine: Machine


@functools.cache
def host() -> Host:
    with _lock:
        if llvm.llvm_version_info < (16,):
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
        lanes = 16 if avx512 else 8 if "+avx2" in present else 4
        return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, Machine(lanes, avx512))


class Library:
    """Loaded machine code, which is freed when this object is collected."""

    def __init__(self, source: str, *, thorough: bool = False) -> None:
        recipe = (llvmlite.__version__, llvm.llvm_version_info, host(), _PASSES, thorough)
        key = f"{recipe}\n{source}"
        with _lock:
            target = _target_machine()
            code = cache.load(key)
            if code is None:
                code = _compile(source, target, thorough)
                cache.store(key, code)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(name))


def _target_machine() -> Any:
    triple, cpu, features, _ = host()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def _compile(source: str, target: Any, thorough: bool) -> bytes:
    # A context of its own, since a context keeps every constant and type that it has ever seen.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = target.triple
        module.data_layout = str(target.target_data)
        module.verify()
        _optimise(module, target, thorough)
        return bytes(target.emit_object(module))


def _optimise(module: Any, target: Any, thorough: bool) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=_THOROUGH_LEVEL)
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(target, options)
    passes = llvm.create_new_module_pass_manager()
    # Older releases of llvmlite offer only whole pipelines.
    if thorough or not all(hasattr(passes, f"add_{name}_pass") for name in _PASSES):
        passes = builder.getModulePassManager()
    else:
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
    passes.run(module, builder)
