"""The `Builder`, which holds the state of one pass over a kernel's source and the IR emitted so far."""

from __future__ import annotations

import ast
import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from treadle import ir
from treadle.errors import CompileError, Span
from treadle.frontend import nesting
from treadle.frontend.arrays.aliasing import AliasLog
from treadle.frontend.captures import Captures
from treadle.frontend.interface import Print
from treadle.frontend.resources.rules import Uses
from treadle.frontend.scalars.widths import WidthGraph
from treadle.frontend.sizes import Sizes

if TYPE_CHECKING:
    from treadle.frontend.conversions import Kind
    from treadle.frontend.frames import Frame
    from treadle.frontend.ndarrays.fusion import Computed
    from treadle.frontend.values import ArrayView
    from treadle.frontend.variables import Layout, LocalBinding, Web

S = TypeVar("S", bound=ir.Statement)
R = TypeVar("R")


class Inference:
    """What earlier passes have inferred. The source is translated again until a pass adds nothing to it."""

    def __init__(self) -> None:
        self.webs: dict[int, Web] = {}
        """For each binding's key, the variables that store it, if it is read where its value is not known."""
        self.unbound: set[int] = set()
        """The keys of the bindings that may be read before any assignment."""
        self.widened: frozenset[int] = frozenset()
        """The keys of the weak numbers that are computed in 64 bits as well as in 32."""
        self.not_counters: set[tuple[int, str]] = set()
        """The locals, by frame and name, that looked like accumulators but are changed in other ways too."""
        self.elements: dict[int, Kind] = {}
        """For each local array that starts from literals, the common type of all that is stored in it."""
        self.items: dict[int, Kind] = {}
        """For each `min` or `max` of a generator, the common type of its items."""
        self.stored: set[int] | None = None
        """The bindings that keep their variables even where their value is known. Giving a local a variable
        can be what makes its value known, so passes may alternate for ever. This is None unless they do."""
        self.captured: dict[int, ArrayView] = {}
        """The parameter for each captured array, by its address, in the order of `Captures.arrays`."""
        self.prints = False
        """Whether the function prints, for which each `while` loop must count its trips."""
        self.planned: set[int] = set()
        self.materialised: set[int] = set()
        """The keys of the array expressions that an earlier pass has seen, and of those that need memory."""
        self.row_major: set[int] = set()
        """The keys of the arrays that are laid out row by row, whatever order NumPy would give them."""
        self.varying: set[tuple[int, str, int]] = set()
        """For the webs that hold arrays, the starts and extents that were found to differ between paths."""
        self._keys: dict[Hashable, int] = {}

    def key(self, *parts: Hashable) -> int:
        """Interns the parts as a number, which then names the same thing in every pass."""
        return self._keys.setdefault(parts, len(self._keys))

    def state(self) -> object:
        growing = (
            self.not_counters,
            self.stored or (),
            self.planned,
            self.materialised,
            self.row_major,
            self.varying,
        )
        sizes = tuple(map(len, growing))
        return self.webs, self.unbound, self.widened, self.elements | self.items, sizes, self.prints


class ArrayState:
    """What one pass knows of the function's arrays. The modules of `ndarrays` say how each part is used."""

    def __init__(self, can_allocate: bool) -> None:
        self.can_allocate = can_allocate
        """Whether the caller provides temporary arrays, as only that of a kernel does."""
        self.arguments: dict[Any, list[ArrayView]] = {}
        """The parameters that lie in each buffer."""
        self.extents: set[ir.Value] = set()
        """The parameters that are lengths of arrays."""
        self.captured: dict[int, ArrayView] = {}
        self.varying: frozenset[tuple[int, str, int]] = frozenset()
        """As the `Inference` had it when the pass began, since a web keeps its variables for a whole pass."""
        self.row_major: frozenset[int] = frozenset()
        self.log: ir.Buffer | None = None
        self.prints: list[Print] = []
        self.has_references = False
        self.numbers: dict[ir.Buffer, int] = {}
        """The number by which pointers name each buffer that the function does not allocate."""
        self.capacities: list[ir.Param] = []
        self.sources: dict[Any, set[Any]] = {}
        """For each web, the arrays that are assigned to it."""
        self.stores: list[tuple[int, Any]] = []
        """The time and the buffer of each store."""
        self.copies: list[tuple[Any, Any, int, int, Any, CompileError]] = []
        self.expressions: list[Computed] = []
        self.evaluated: dict[Hashable, Any] = {}
        self.probed: Computed | None = None
        self.is_logging = True
        self.open_indices: tuple[ir.Value, ...] = ()
        """The indices of the array statement whose body is being emitted."""
        self.masks: dict[ArrayView, Any] = {}
        self.updated: set[object] = set()
        """The loads by which `ufunc.at` reads what it is about to replace."""

    def note_argument(self, view: ArrayView) -> None:
        self.arguments.setdefault(view.buffer, []).append(view)
        self.extents.update(view.shape)


class Builder:
    """Nearly every function of the front end takes one of these as `b`. A new one is made for each pass."""

    frame: Frame
    """The call that is being inlined."""
    node: ast.AST
    """The syntax that errors and new statements point to."""

    def __init__(
        self,
        inferred: Inference,
        fast: bool,
        captures: Captures,
        numbers: Mapping[ir.Value, Any] | None = None,
    ) -> None:
        """`numbers` are those of the present call. Only a kernel has them, and only it can allocate."""
        self.sizes, self.arrays = Sizes(numbers or {}), ArrayState(numbers is not None)
        self.inferred, self.arrays.varying = inferred, frozenset(inferred.varying)
        self.arrays.row_major = frozenset(inferred.row_major)
        self.fast = fast
        self.is_differentiated = False
        """Whether the function is for a gradient, and so must say which derivatives are special."""
        self.captures = captures
        self.out: ir.Block = []
        """The block to which new statements are appended."""
        self.bindings: list[LocalBinding] = []
        self.reads: dict[LocalBinding, None] = {}
        """The bindings that are read from variables, because their values are not known there."""
        self.seen: list[LocalBinding] = []
        """Every binding that is read, whether or not its value is known."""
        self.changes: dict[tuple[str, Frame, ast.AST], list[LocalBinding]] = {}
        """For each statement that stores to a part of a local, the bindings that it has made."""
        self.late_checks: list[tuple[LocalBinding, Layout, str, Frame, ast.AST]] = []
        self.results: set[int] = set()
        """The bindings that are the results of helpers."""
        self.variables: dict[int, tuple[ir.Var, ...]] = {}
        self.flags: dict[int, ir.Var] = {}
        self.widths = WidthGraph()
        self.weak_buffers: dict[ir.Buffer, tuple[int, ir.Buffer | None]] = {}
        """For each local buffer of weak numbers, its key and the buffer of its wide version, if any."""
        self.wide_parameters: list[ir.Param] = []
        """The `int` and `float` parameters for which the call offers 64 bits."""
        self.counted: set[tuple[int, str]] = set()
        """The locals that were treated as accumulators."""
        self.reassigned: set[tuple[int, str]] = set()
        """The locals that were assigned in a way that no accumulator may be."""
        self.errors: list[CompileError] = []
        """The errors so far. One may be due to a type that a later statement corrects, so a pass goes on."""
        self.uses = Uses()
        self.aliasing = AliasLog()
        self.clock = 0
        self.namespace: Hashable = None
        """Keeps apart the keys of code that one pass may translate more often than another."""
        self._sites = 0
        self._depth = 0
        self._visits: Counter[Hashable] = Counter()

    @property
    def numpy_rules(self) -> bool:
        return self.frame.numpy_rules

    @contextlib.contextmanager
    def under_rules(self, *, numpy: bool) -> Iterator[None]:
        frame = self.frame
        outer, frame.numpy_rules = frame.numpy_rules, numpy
        try:
            yield
        finally:
            frame.numpy_rules = outer

    @property
    def is_in_loop(self) -> bool:
        return any(region.branch is None for region in self.aliasing.regions)

    def fresh_key(self, label: str = "") -> int:
        """Gives a key for this visit to the current node. An unrolled loop visits its nodes many times."""
        place = (self.frame.key, self.node, label, self.namespace)
        self._visits[place] += 1
        return self.inferred.key(place, self._visits[place])

    def span(self, node: ast.AST | None = None) -> Span:
        return self.frame.span(node or self.node)

    def error(self, message: str, remedy: str, node: ast.AST | None = None) -> CompileError:
        return CompileError(message, self.span(node), remedy)

    def emit(self, statement: S) -> S:
        self.out.append(statement)
        return statement

    def within(self, block: ir.Block, fill: Callable[[], R]) -> R:
        """Runs `fill`, with what it emits going to `block`."""
        outer, self.out = self.out, block
        try:
            return fill()
        finally:
            self.out = outer

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Counts one more level of nesting while a branch's arm is translated, and refuses too many."""
        nesting.require_room(self._depth + 1, self.span())
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def site(self, error: type[Exception], message: str) -> ir.Site:
        self._sites += 1
        return ir.Site(self._sites - 1, error, message, self.span())

    def check(self, condition: ir.Value, error: type[Exception], message: str) -> None:
        if condition is not ir.TRUE:
            self.emit(ir.Check(condition, self.site(error, message)))

    def op(self, name: str, *operands: Any) -> ir.Value:
        return ir.op(name, *operands, fast=self.fast and not self.frame.is_library)
