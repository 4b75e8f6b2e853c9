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
from treadle.backends.cpu.passes.extents import Shortness, ShortnessFinder, with_shortness
from treadle.backends.cpu.passes.interiors import with_interiors
from treadle.backends.cpu.passes.rows import without_short_rows
from treadle.backends.cpu.passes.wraps import with_near_wraps
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.entries import as_parallel_loops
from treadle.compiler.passes.legalise import legalise
from treadle.compiler.passes.numbering import number_iterations
from treadle.compiler.passes.recurrences import carry_recurrences
from treadle.compiler.passes.subroutines import with_subroutines
from treadle.compiler.passes.trees import spell_trees
from treadle.target import Target


class NativeCompilation(Compilation):
    """A function for the CPU. It is compiled again only for short extents, or to make a long loop poll."""

    def __init__(self, function: ir.Function, target: Target, effort: Effort = Effort.THOROUGH) -> None:
        self._function, self._target, self._effort = function, target, effort
        self._finder = ShortnessFinder(function)
        self._versions: dict[Shortness, tuple[ir.Function, Durations]] = {}
        self._codes: dict[tuple[ir.Function, Loops], NativeCode] = {}

    def _lowered(self, function: ir.Function) -> ir.Function:
        function = without_short_rows(as_parallel_loops(number_iterations(spell_trees(function))))
        return legalise(with_near_wraps(with_interiors(carry_recurrences(function))), self._target)

    def _version(self, known: Known) -> tuple[ir.Function, Loops]:
        if (shortness := self._finder.find(known)) not in self._versions:
            function = with_subroutines(with_shortness(self._function, shortness), self._lowered)
            self._versions[shortness] = function, Durations(function)
        function, durations = self._versions[shortness]
        return function, durations.unpolled(known)

    def code(self, known: Known) -> NativeCode:
        function, unpolled = version = self._version(known)
        if version not in self._codes:
            self._codes[version] = compile_function(function, jit.host().machine, unpolled, self._effort)
        return self._codes[version]

    def source(self, known: Known) -> str:
        function, unpolled = self._version(known)
        return emit(function, jit.host().machine, unpolled)[0].text()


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
