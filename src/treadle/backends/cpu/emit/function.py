"""A whole function as an LLVM module, whose entry point takes the frame."""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.emit.atomics import AtomicEmitter
from treadle.backends.cpu.emit.divergence import LaneDivergence
from treadle.backends.cpu.emit.durations import Loops
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.emit.failures import Failures
from treadle.backends.cpu.emit.launch import launch
from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.cpu.emit.polls import Polls
from treadle.backends.cpu.emit.statements import StatementEmitter
from treadle.backends.cpu.layouts import ENTRY, FAULT_DATA, FAULT_KEY, SLOT, FrameLayout, Machine
from treadle.backends.llvm.instructions import Term, constant
from treadle.ir.schedule import schedule

_FORMATS = {"bool": "?7x", "i32": "i4x", "u32": "I4x", "i64": "q", "u64": "Q", "f32": "f4x", "f64": "d"}
"""The `struct` format of each type, padded to a slot."""


def emit(function: ir.Function, machine: Machine, unpolled: Loops) -> tuple[LlvmModule, FrameLayout]:
    """Returns a function's module and its frame's layout. All loops but the `unpolled` look for Ctrl-C."""
    module = LlvmModule(function, machine, unpolled)
    code = Emitter(module)
    for fault in module.faults:
        code.store(code.in_frame(fault), constant(ir.U32, 0))
        code.store(code.in_frame(fault + FAULT_KEY), constant(ir.U64, 0))
    for callee in ir.subroutines(function):
        module.subroutines[callee] = _subroutine(module, callee)
    _define(code, function, module.results, "ptr %frame", ENTRY)
    params = "".join("d" if param.type.is_float else _FORMATS[param.type.name] for param in function.params)
    results = "".join(_FORMATS[result.type.name] for result in function.results)
    return module, FrameLayout(
        frame_bytes=module.frame_bytes,
        loop_bytes=module.loop_bytes,
        scratch_bytes=module.scratch_bytes,
        inputs="=" + "Q" * len(function.buffers) + params,
        outputs="=" + f"I{module.fault_bytes - 4}x" * function.calls + results,
        parallel=bool(module.launcher),
        polls=module.polls,
        fault_data=tuple((fault + FAULT_DATA, fault + module.fault_bytes) for fault in module.faults),
    )


def _define(code: Emitter, function: ir.Function, results: list[int], parameters: str, name: str = "") -> str:
    """Adds the function to the module, and gives its name. `results` are places in the frame."""
    code.module.placed = schedule(function.body, function.results)

    def store_results() -> None:
        code.place(None)
        for offset, result in zip(results, function.results, strict=True):
            code.store(code.in_frame(offset), code.value(result))

    atomics, polls = AtomicEmitter(code, alone=constant(ir.BOOL, True)), Polls(code)
    statements = StatementEmitter(code, LaneDivergence(), atomics, Failures(code), polls, launch)
    statements.run(function.body, None, 0, then=store_results)
    polls.finish()
    return code.module.add_function(code.define(parameters), has_loops=statements.has_loops, name=name)


def _subroutine(module: LlvmModule, function: ir.Function) -> tuple[str, list[int]]:
    code, results = Emitter(module), [module.reserve(SLOT) for _ in function.results]
    code.bases = {buffer: f"%buffer{at}" for at, buffer in enumerate(function.buffers)}
    code.terms = {param: Term(f"%param{at}", param.type) for at, param in enumerate(function.params)}
    parameters = ["ptr %frame", *(f"ptr {base}" for base in code.bases.values()), *code.terms.values()]
    return _define(code, function, results, ", ".join(map(str, parameters))), results
