"""Starting a parallel loop: how many lanes it gets, how it is cut into chunks, and who runs them."""

from __future__ import annotations

import math

from treadle import ir
from treadle.backends.cpu.emit.cost import Cost
from treadle.backends.cpu.emit.divergence import private_buffers
from treadle.backends.cpu.emit.durations import SHORT
from treadle.backends.cpu.emit.emitters import STACK_BYTES, Emitter
from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.cpu.emit.polls import Polls
from treadle.backends.cpu.emit.reductions import MAX_CHUNKS
from treadle.backends.cpu.emit.task import Task
from treadle.backends.cpu.layouts import (
    CHUNK_SIZE,
    CHUNKS,
    FOLLOWERS,
    HEAVY_ITERATIONS,
    ITERATIONS,
    LAUNCH,
    POOL,
    THREADS,
)
from treadle.backends.llvm.instructions import Term, constant

_CHUNK_COST = 8192.0
"""The least work that is worth handing to another thread: a few microseconds."""
_FEWEST_CHUNKS = 16.0
"""With less work, moving the data to another core's cache costs more than that core saves."""
_MOST_FOLLOWERS, _FEWEST_FOLLOWING_CHUNKS, _FEW_THREADS = 32, 4.0, 4
_CHUNKS_PER_THREAD = 32
_SCATTER_CHUNKS_PER_THREAD = 4
"""A scatter gets fewer chunks, since each one clears and merges a private copy."""
_SHORT_ROW = 4
_SHORT_BODY = 160


def launch(code: Emitter, polls: Polls, loop: ir.Parallel, call: int) -> None:
    module = code.module
    lanes = _lanes(module, loop)
    task = Task(module, loop, call, lanes)
    if lanes > 1 and task.cost.typical() > Cost(module, loop.body).typical():
        task = Task(module, loop, call, 1)
    for captured, offset in task.code.captures.items():
        if isinstance(captured, ir.Buffer):
            code.do(f"store ptr {code.base(captured)}, ptr {code.in_frame(offset)}")
        else:
            code.store(code.in_frame(offset), code.value(captured))
    total = constant(ir.I32, 1)
    for extent in code.values(loop.extents):
        total = code.op("mul", total, extent)
    # A loop that is worth nothing is a single chunk, whose lanes store in their order.
    share = 0.0 if loop.is_ordered else 1 / _CHUNK_COST
    (each,) = code.evaluate([task.cost.expected(loop.counters) * share], {})
    per_thread = _SCATTER_CHUNKS_PER_THREAD if task.scatters else _CHUNKS_PER_THREAD
    arguments = f"ptr %frame, ptr {task.define()}, {total}, {each}, i32 {task.code.lanes}, i32 {per_thread}"
    module.launcher = module.launcher or _launcher(module)
    code.do(f"call void {module.launcher}({arguments})")
    polls.leave_if_stopped()
    for root in task.roots:
        root.finish(code, code.load(code.in_frame(CHUNKS), ir.I32))


def _launcher(module: LlvmModule) -> str:
    """Defines the function that cuts any loop into chunks and runs them, and gives its name.

    `%each` is the cost of one iteration, as a share of the least that is worth handing to another thread.
    """
    code = Emitter(module)
    total, lanes, per_thread = (Term(name, ir.I32) for name in ("%total", "%lanes", "%per_thread"))
    worthwhile = code.op("mul", code.op("cast", total, type=ir.F32), Term("%each", ir.F32))
    size, chunks = _divide(code, total, _as_follower(code, total, worthwhile), lanes, per_thread)
    for offset, number in ((ITERATIONS, total), (CHUNK_SIZE, size), (CHUNKS, chunks)):
        code.store(code.in_frame(offset), number)
    end, polls = code.label(), Polls(code)
    with code.when(code.op("lt", 1, chunks)):
        pool = code.frame_pointer(POOL)
        code.do(f"call void {code.frame_pointer(LAUNCH)}(ptr {pool}, ptr %task, ptr %frame, {chunks})")
        code.jump(end)
    code.do("call void %task(ptr %frame, i32 0, i32 0)")
    # The pool polls before each chunk. A function of many loops that run without it must do so too.
    with code.when(code.op("lt", SHORT / _CHUNK_COST, worthwhile), rarely=True):
        polls.poll()
    code.start(end)
    polls.finish()
    return module.add_function(
        code.define(f"ptr %frame, ptr %task, {total}, float %each, {lanes}, {per_thread}")
    )


def _as_follower(code: Emitter, total: Term, worthwhile: Term) -> Term:
    """Counts a light loop as worth sharing if it soon follows a heavy one, unless it is tiny and unlike it.

    The two probably use the same arrays, whose parts are now in the other cores' caches. Fetching those
    back at every step of a time loop would take many times as long as the loop itself.
    """
    heavy, followers = (code.load(code.in_frame(at), ir.I32) for at in (HEAVY_ITERATIONS, FOLLOWERS))
    is_heavy = code.op("le", _FEWEST_CHUNKS, worthwhile)
    is_alike = code.op("lt", code.op("abs", code.op("sub", total, heavy)), code.op("rsh", heavy, 2))
    # A loop that is worth nothing must keep its order, and so stays a single chunk.
    may_follow = code.op("and", code.op("lt", 0, followers), code.op("lt", 0, worthwhile))
    left = code.op("select", is_heavy, _MOST_FOLLOWERS, code.op("max", code.op("sub", followers, 1), 0))
    code.store(code.in_frame(FOLLOWERS), left)
    code.store(code.in_frame(HEAVY_ITERATIONS), code.op("select", is_heavy, total, heavy))
    raised = code.op("max", worthwhile, _FEWEST_CHUNKS)
    # A few cores gain too little from an unlike loop to pay for handing it over.
    has_many_cores = code.op("lt", _FEW_THREADS, code.frame_number(THREADS, ir.I32))
    is_enough = code.op("and", has_many_cores, code.op("le", _FEWEST_FOLLOWING_CHUNKS, worthwhile))
    gains = code.op("or", is_alike, is_enough)
    return code.op("select", code.op("and", gains, may_follow), raised, worthwhile)


def _lanes(module: LlvmModule, loop: ir.Parallel) -> int:
    """Returns how many iterations share a vector, if vectors turn out to pay."""
    lanes = module.machine.lanes
    private = sum(buffer.nbytes for buffer in private_buffers(loop))
    row = ir.number_of(loop.extents[-1])
    short_row = row is not None and row < _SHORT_ROW
    statements = list(ir.walk(loop.body))
    local_atomics = any(isinstance(s, ir.Atomic) and s.buffer.space != "storage" for s in statements)
    if loop.is_coarse or short_row or local_atomics or private * lanes > STACK_BYTES:
        return 1
    # An inner loop waits on its own last trip, so twice the lanes cost little more while they fit registers.
    has_loop = any(isinstance(statement, (ir.For, ir.Loop)) for statement in statements)
    carried = sum(max(var.type.size, 4) for var in {s.var for s in statements if isinstance(s, ir.Set)})
    registers = 12 if module.machine.avx512 else 6
    fits = (carried + private) // 4 <= registers and module.size_of(loop.body) <= _SHORT_BODY
    return 2 * lanes if 1 < lanes < (row or math.inf) and has_loop and fits else lanes


def _divide(code: Emitter, total: Term, worthwhile: Term, lanes: Term, per_thread: Term) -> tuple[Term, Term]:
    """Returns the size of a chunk and their number, at least 1. With several, the size is a power of two.

    `worthwhile` is the number of chunks that the loop has work for.
    """
    threads = code.frame_number(THREADS, ir.I32)
    most = code.op("min", code.op("mul", threads, per_thread), MAX_CHUNKS)
    size, chunks = code.cell_of(total), code.cell_of(constant(ir.I32, 1))
    several = code.op("and", code.op("lt", 1, threads), code.op("lt", lanes, total))
    with code.when(code.op("and", several, code.op("le", _FEWEST_CHUNKS, worthwhile))):
        wanted = code.op("min", code.op("cast", worthwhile, type=ir.I32), most)
        last = code.op("sub", total, 1)
        least = code.op("or", code.op("quot", last, wanted), code.op("sub", lanes, 1))
        shift = code.op("sub", 32, code.op("clz", least))
        code.set(size, code.op("lsh", 1, shift))
        code.set(chunks, code.op("add", code.op("rsh", last, shift), 1))
    return code.get(size), code.get(chunks)
