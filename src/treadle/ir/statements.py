"""Statements: the structured, ordered part of the IR.

Some statements are values too. Such a value may be used later in its block, and in blocks nested there.
Anything that must outlive its block goes through a `Var`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from treadle.errors import Span
from treadle.ir.sites import Site
from treadle.ir.types import BOOL, I32, U32, ScalarType
from treadle.ir.values import ZERO, Const, Param, Slot, Value, builtin, number_of


class Var:
    """A mutable scalar. It needs no declaration, and holds an unspecified value until it is set."""

    def __init__(self, name: str, type: ScalarType) -> None:
        self.name = name
        """The author's name for the local that it is part of, for messages."""
        self.type = type


class Strides(NamedTuple):
    """The kind of memory behind a buffer that is not simply aligned, dense and padded to 16 bytes.

    The buffer's bytes are those of an array of `rank` axes with numbers of `unit` bytes, read row by row.
    That array's extents and strides come with its address.
    """

    rank: int
    unit: int


@dataclass(eq=False, repr=False)
class Buffer:
    """A row-major array of elements of `itemsize` bytes, each made of scalars at aligned offsets."""

    name: str
    shape: tuple[Value, ...]
    """i32 `Param`s or constants. Only a storage buffer may have a `Param`."""
    itemsize: int
    unit: ScalarType | None
    """The type of every scalar in an element, or None if they differ."""
    space: Literal["storage", "shared", "local"] = "storage"
    """Passed by the host, shared by a workgroup, or private to an iteration."""
    alias_of: Buffer | None = None
    """Another of the function's buffers, in the same memory. No parallel loop writes one and uses both."""
    is_arena: bool = False
    """Whether it holds a program's scalars, which a device keeps with its other ones."""
    strides: Strides | None = None
    """Set only as a function is handed to a back end, since no proof depends on it."""

    @property
    def memory(self) -> Buffer:
        return self.alias_of or self

    @property
    def nbytes(self) -> int:
        """Its size, for a buffer whose extents are constants."""
        return self.itemsize * math.prod(int(number_of(extent) or 0) for extent in self.shape)


class Statement:
    inputs: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a value or a tuple of values."""
    nested: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a block."""


Block = list[Statement]


@dataclass(eq=False, repr=False)
class Get(Statement, Value):
    var: Var
    span: Span | None = None

    def __post_init__(self) -> None:
        self.type = self.var.type


@dataclass(eq=False, repr=False)
class Set(Statement):
    inputs = ("value",)
    var: Var
    value: Value
    span: Span | None = None


@dataclass(eq=False, repr=False)
class Access(Statement):
    """One scalar in a buffer. The i32 `indices` are in range, and `offset` is in bytes from the element."""

    buffer: Buffer
    indices: tuple[Value, ...]
    offset: Value
    storage: ScalarType
    span: Span | None = field(default=None, kw_only=True)

    @property
    def writes(self) -> bool:
        return self.operation != "load" if isinstance(self, Atomic) else isinstance(self, Store)


@dataclass(eq=False, repr=False)
class Load(Access, Value):
    inputs = ("indices", "offset")

    def __post_init__(self) -> None:
        self.type = self.storage.loaded


@dataclass(eq=False, repr=False)
class Store(Access):
    """A store to u8 keeps the low byte of an i32."""

    inputs = ("indices", "offset", "value")
    value: Value
    reserved: bool = field(default=False, kw_only=True)
    """Whether a counter handed out the index, so that no other iteration has the element."""


FAR_PAST_FULL = 0xC000_0000
"""Whoever finds a counter here pulls it back. That leaves room for 2**30 reservations under way."""


@dataclass(eq=False, repr=False)
class Atomic(Access, Value):
    """An indivisible update, whose value is what the memory held before.

    `operation` is `add`, `sub`, `min`, `max`, `and`, `or`, `xor` or `exchange` with one operand, `load`
    with none, or `compare_exchange` with the expected and the new value. Floats have `add`. Until
    `compiler/scatters` lowers them they also have `min`, `max` and the exact `sum`, whose values are unused.
    """

    inputs: ClassVar[tuple[str, ...]] = ("indices", "offset", "operands")
    operation: str
    operands: tuple[Value, ...]

    def __post_init__(self) -> None:
        self.type = self.storage


@dataclass(eq=False, repr=False)
class ReplicatedAtomic(Atomic):
    """An update of whichever of some copies of a word the tier likes. They lie `stride` elements apart.

    The buffer starts with `SPARE_BYTES` of zeros for each copy, which the tier may use for a lock.
    """

    inputs = (*Atomic.inputs, "stride")
    SPARE_BYTES = 128

    stride: Value
    copies: int


@dataclass(eq=False, repr=False)
class Fresh(Statement):
    """The contents of a local buffer are no longer needed: all of it is about to be stored."""

    buffer: Buffer


@dataclass(eq=False, repr=False)
class Bound(Statement, Value):
    """Python's indexing: an index of any integer type as an i32 in `range(extent)`, or a failure.

    Specialisation replaces each with its index where that is proved to be in range, or else with a `Check`
    whose values are the index, as its author computed it, and the extent: see `Site.with_index`.
    """

    inputs = ("index", "extent")
    index: Value
    extent: Value
    site: Site

    def __post_init__(self) -> None:
        self.type = I32


@dataclass(eq=False, repr=False)
class Check(Statement):
    """Unless the condition holds, report the site and leave the innermost `Attempt`."""

    inputs = ("condition", "values")
    condition: Value
    site: Site
    values: tuple[Value, ...] = ()
    """What a failure reports, one for each of the site's fields."""


@dataclass(eq=False, repr=False)
class Rule(Statement):
    """Gives some `values` again as `results`, and says what derivative those have.

    Only a function that is translated for a gradient has any, and `compiler/gradients` removes them.
    """

    inputs = ("arguments", "values", "nearby")
    arguments: tuple[Value, ...]
    """All that the results' gradient may go to."""
    values: tuple[Value, ...]
    results: tuple[Slot, ...]
    backward: Function | None = None
    """From the results' cotangents, the arguments and the values, to the cotangent of each argument."""
    refusal: str = ""
    """If it has arguments and no `backward`, what it is that cannot be differentiated."""
    nearby: tuple[Value, ...] = ()
    """What the backward run takes for the values, if the derivative is only a limit at those themselves."""
    span: Span | None = None


REVERSE = builtin("reverse", type=BOOL)
"""The condition of an `If` whose first arm is the gradient of its second, and never runs otherwise.

That arm ends in a `Rule` whose arguments are loads. They name the result's buffer and its cotangent's, and
then each operand's and its gradient's.
"""


@dataclass(eq=False, repr=False)
class Attempt(Statement):
    """The block that a failed `Check` leaves: one iteration of a parallel loop, or a whole call.

    No `Break` or `Continue` crosses it. After a failure, the `Var`s that it sets are unspecified.
    """

    inputs = ("position", "row_shape")
    nested = ("body",)
    body: Block
    call: int = 0
    """Which of the function's calls the failure belongs to."""
    position: tuple[Value, ...] = ()
    row_shape: tuple[Value, ...] = ()
    """An iteration's i32 coordinates, and the extents of all axes but the first, which order its failure.

    A back end fills them in as it lowers the loop, so that earlier passes do not count them as work.
    """


@dataclass(eq=False, repr=False)
class If(Statement):
    inputs = ("condition",)
    nested = ("then", "otherwise")
    condition: Value
    then: Block
    otherwise: Block = field(default_factory=list)


LoopMode = Literal[
    "range",
    "quiet",
    "parallel",
    "unordered",
    "assumed",
    "plain",
    "array",
    "tree",
    "steps",
    "ordered",
    "scatter",
    "required",
]
"""What the author wrote. `assumed` is `assume_independent=True`, and `quiet` is a `range` under `@td.jit`,
which gives no warning if it runs in order. The others are the compiler's or its library's own:

- A `plain` loop runs in order wherever it stands, and so do the loops inside it.
- An `array` loop is an array statement, whose iterations are independent but for reductions.
- A `tree` loop is an `array` loop that ends by adding terms to some variables, or by multiplying them. It
  does that in tree order even where it does not run in parallel.
- A `steps` loop runs in order, but the loops inside it may be parallel.
- An `ordered` loop is an `array` loop in which the last iteration to store an element decides it.
- A `scatter` loop is an array statement that updates elements, exactly if they are floats.
- A `required` loop is a `range` that uses a resource, and so must be parallel. It has no exact scatter.
"""


@dataclass(eq=False, repr=False)
class For(Statement):
    """Python's `range`, in the type of `index`, with a step that is not 0. Legalisation makes the step 1."""

    inputs = ("start", "stop", "step")
    nested = ("body",)
    index: Slot
    start: Value
    stop: Value
    step: Value
    body: Block
    mode: LoopMode = "plain"
    span: Span | None = None
    nest: Literal["none", "syntax", "axis"] = "none"
    """Whether the last statement of `body` is a `For` that was the whole body in the source (the
    statements before it compute its bounds), or the next axis of the same `td.grid`."""


@dataclass(eq=False, repr=False)
class DeviceLoop(For):
    """A loop from 0 to a number that the host has. It may hold parallel loops, whose failure ends it."""

    indirect: bool = False
    """Whether a device launches its parallel loops indirectly, or else lets each test whether to run."""
    may_peek: bool = False
    """Whether the host may look whether it has ended, to stop encoding."""


@dataclass(eq=False, repr=False)
class Loop(Statement):
    """Repeats until a `Break`."""

    nested = ("body",)
    body: Block
    mode: LoopMode = "plain"
    span: Span | None = None


@dataclass(eq=False, repr=False)
class Break(Statement):
    span: Span | None = None


class Continue(Statement):
    pass


@dataclass(eq=False, repr=False)
class Barrier(Statement):
    """Waits for the whole workgroup, and orders its accesses to memory."""

    span: Span | None = None
    storage: bool = False
    """Whether an access to a storage buffer depends on it too. The lowering of an entry finds that out."""
    shared_only: bool = False
    """Its author needs no order among accesses to storage buffers."""


@dataclass(eq=False, repr=False)
class Subgroup(Statement, Value):
    """An operation over the lanes of a subgroup, all of which reach it.

    `add`, `min`, `max`, `and`, `or`, `xor`, `inclusive_add` and `exclusive_add` take a 32-bit number; `any`,
    `all` and `ballot` a bool; `broadcast` and `shuffle` a 32-bit number and a u32 lane that exists.
    """

    inputs = ("operands",)
    operation: str
    operands: tuple[Value, ...]
    span: Span | None = None

    def __post_init__(self) -> None:
        self.type = U32 if self.operation == "ballot" else self.operands[0].type


@dataclass(eq=False, repr=False)
class Reduction:
    """A fold in tree order over the iterations of a `Parallel`. The tuples have one entry per scalar."""

    partials: tuple[Var, ...]
    """Where the body leaves its iteration's value. It sets them on every path."""
    identity: tuple[Const, ...]
    """Merging it, on either side, changes no bit. So it may stand in for missing iterations."""
    left: tuple[Slot, ...]
    right: tuple[Slot, ...]
    merged: tuple[Value, ...]
    """Two neighbours as one, in terms of `left`, `right` and static values."""
    initial: tuple[Value, ...]
    results: tuple[Slot, ...]
    """After the loop: `initial`, on the left, merged with the root of the tree."""
    any_order: bool
    """Whether every order of folding gives the same bits."""


@dataclass(eq=False, repr=False)
class Parallel(Statement):
    """Independent iterations, numbered row by row. It stands in no `Parallel`, though it may in a `Loop`.

    Each i32 counter runs from 0 up to its extent, which is not negative; their product fits an i32.
    The body may use values from outside. Its `Var`s and local buffers are private to one iteration.
    No `Break` or `Continue` crosses it.
    """

    inputs = ("extents",)
    nested = ("body",)
    counters: tuple[Slot, ...]
    extents: tuple[Value, ...]
    body: Block
    reductions: tuple[Reduction, ...] = ()
    span: Span | None = None
    label: int = field(default=0, kw_only=True)
    """Which of a program's groups it is, for reports."""
    is_coarse: bool = field(default=False, kw_only=True)
    """Whether its author made each iteration a task for one thread, which no vector should share."""
    is_ordered: bool = field(default=False, kw_only=True)
    """Whether iterations may store the same element of its one written array. The last of them decides."""


@dataclass(eq=False, repr=False)
class Workgroups(Parallel):
    """An entry's invocations, which may share memory and race. It has no reductions.

    The counters are the workgroup's z, y and x, then the same within it, where the extents are constants.
    The properties give x first.
    """

    subgroup_size: int = 1
    """What the body takes it to be. Every tier can run subgroups of one lane."""
    unset: frozenset[Buffer] = frozenset()
    """The shared buffers that need not be zeroed as a workgroup starts."""
    textures: tuple[str, ...] = ()
    """The names of the entry's texture parameters."""

    @property
    def size(self) -> tuple[int, int, int]:
        z, y, x = (int(number_of(extent) or 0) for extent in self.extents[3:])
        return x, y, z

    @property
    def counts(self) -> tuple[Value, ...]:
        return self.extents[2::-1]

    @property
    def group_id(self) -> tuple[Value, ...]:
        return self.counters[2::-1]

    @property
    def local_id(self) -> tuple[Value, ...]:
        return tuple(x if size > 1 else ZERO for x, size in zip(self.counters[:2:-1], self.size, strict=True))

    @property
    def global_id(self) -> tuple[Value, ...]:
        axes = zip(self.group_id, self.size, self.local_id, strict=True)
        return tuple(group * size + local for group, size, local in axes)

    @property
    def local_index(self) -> Value:
        (x, y, z), (width, height, _) = self.local_id, self.size
        return (z * height + y) * width + x


@dataclass(eq=False, repr=False)
class SubroutineCall(Statement):
    """Runs another function, so that code which a program repeats is compiled once. It is in no `Parallel`.

    The callee makes no such calls itself. If it fails, so does the `Attempt` around this statement.
    """

    inputs = ("arguments",)
    function: Function
    buffers: tuple[Buffer, ...]
    """They are distinct, though some may be aliases."""
    arguments: tuple[Value, ...]
    results: tuple[Slot, ...] = ()
    site_offset: int = 0
    """What is added to the order of the callee's sites, so that each call has sites of its own."""
    label: int = 0
    """Stands for the `label` of the callee's parallel loops."""


@dataclass(eq=False, repr=False, frozen=True)
class Function:
    """One call, or several that run as one. Buffers overlap only if they are aliases, or both only read."""

    name: str
    buffers: tuple[Buffer, ...]
    """The storage buffers, in the order in which the host passes them."""
    params: tuple[Param, ...]
    """Every number that the host passes, the buffers' extents included."""
    body: Block
    results: tuple[Value, ...] = ()
    """Evaluated after the body."""
    calls: int = 1
    aggregates: tuple[str, ...] = ()
    """The names of the by-value parameters that are neither numbers nor vectors."""
