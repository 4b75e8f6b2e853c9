"""A function's way from the shared passes' IR to machine code. A cached call never imports this."""

from __future__ import annotations

from treadle import ir
from treadle.backends.base import Compilation
from treadle.backends.cpu import jit
from treadle.backends.cpu.emit.durations import Durations, Loops
from treadle.backends.cpu.emit.function import emit
from treadle.backends.cpu.jit import Effort
from treadle.backends.cpu.layouts import Machine
from treadle.backends.cpu.native import NativeCode
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.entries import as_parallel_loops
from treadle.compiler.passes.legalise import legalise
from treadle.compiler.passes.numbering import number_iterations
from treadle.compiler.passes.recurrences import carry_recurrences
from treadle.compiler.passes.subroutines import with_subroutines
from treadle.compiler.passes.trees import spell_trees
from treadle.target import Target


class NativeCompilation(Compilation):
    """A function for the CPU. It is compiled again only if a call makes a loop long enough to poll."""

    def __init__(self, function: ir.Function, target: Target, effort: Effort = Effort.THOROUGH) -> None:
        self._effort = effort

        def lowered(each: ir.Function) -> ir.Function:
            return legalise(
                carry_recurrences(as_parallel_loops(number_iterations(spell_trees(each)))), target
            )

        self._function = with_subroutines(function, lowered)
        self._durations = Durations(self._function)
        self._codes: dict[Loops, NativeCode] = {}

    def code(self, known: Known) -> NativeCode:
        unpolled = self._durations.unpolled(known)
        if unpolled not in self._codes:
            machine = jit.host().machine
            self._codes[unpolled] = compile_function(self._function, machine, unpolled, self._effort)
        return self._codes[unpolled]

    def source(self, known: Known) -> str:
        return emit(self._function, jit.host().machine, self._durations.unpolled(known))[0].text()


def compile_function(
    function: ir.Function, machine: Machine, unpolled: Loops = frozenset(), effort: Effort = Effort.THOROUGH
) -> NativeCode:
    """Compiles a legalised function. Every loop but the `unpolled` ones looks for Ctrl-C.

    `effort` is for the parts that have serial loops.
    """
    module, layout = emit(function, machine, unpolled)
    efforts = {True: effort, False: Effort.QUICK}
    objects = (jit.object_code(text, efforts[has_loops]) for has_loops, text in module.parts().items())
    return NativeCode(tuple(objects), layout)
