"""Parses and optimises LLVM IR. Callers hold Ctrl-C back, since llvmlite cannot free half-built objects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

VERSIONS = f"llvmlite {llvmlite.__version__}, LLVM {llvm.llvm_version_info}"
IS_OLD: bool = llvm.llvm_version_info < (16,)
"""Whether this is llvmlite 0.44, which must be initialised by hand."""


@contextlib.contextmanager
def parsed(source: str, machine: Any) -> Iterator[Any]:
    """Gives the verified module, in a context of its own, since a context keeps all its constants."""
    # llvmlite 0.44 offers opaque pointers only for the whole process, which would change Numba too.
    context = llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True)) if IS_OLD else llvm.create_context()
    with context, llvm.parse_assembly(source, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        yield module


def optimise(module: Any, machine: Any, level: int, *, vectorise: bool, only: Sequence[str] = ()) -> None:
    """Runs LLVM's pipeline for this level, or `only` the named passes."""
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.slp_vectorization = vectorise
    builder = llvm.create_pass_builder(machine, options)
    passes = llvm.create_new_module_pass_manager()
    steps = [f"add_{name}_pass" for name in only]
    # llvmlite 0.44 lacks some of the single passes, and runs a whole pipeline instead.
    if steps and all(hasattr(passes, step) for step in steps):
        for step in steps:
            getattr(passes, step)()
    else:
        passes = builder.getModulePassManager()
    passes.run(module, builder)
