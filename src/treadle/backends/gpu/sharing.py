"""Compiles copies of the same code once. What they share reads the constants in which they differ."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

from treadle import ir
from treadle.backends.gpu import memory
from treadle.backends.gpu.faults import FaultReporter
from treadle.backends.gpu.fingerprints import DispatchConstant, Fingerprint
from treadle.backends.gpu.lowering import StagedLowering
from treadle.backends.gpu.words import Views

T = TypeVar("T")

_MOST_VERSIONS = 3
"""Up to this many copies of some code that differ in their constants are each compiled for their own."""
_SITE_OFFSET = DispatchConstant(ir.const(ir.U32, 0))
"""How far a loop's sites follow those of the model from which its code was made."""


class CodeCopy(NamedTuple):
    """The code of one launch, as a copy of a model."""

    key: Hashable
    """It is equal for the launches that one piece of compiled code can serve."""
    own: Fingerprint
    model: Fingerprint
    workgroup: tuple[int, int, int]
    build: Callable[[FaultReporter, Views], ir.Block]
    """Returns the model's code for one invocation."""

    @property
    def constants(self) -> tuple[ir.Const, ...]:
        """What it has in place of the model's constants, and then in place of `_SITE_OFFSET`."""
        offset = ir.const(ir.U32, self.own.first_site - self.model.first_site)
        return *(each.constant for each in self.own.constants), offset


class ModelCode(NamedTuple):
    """One invocation's code, for a tier to finish."""

    body: ir.Block
    workgroup: tuple[int, int, int]
    views: Views
    faults: FaultReporter
    constants: tuple[DispatchConstant, ...]
    """Those that are left in the body, since its copies differ in them."""


class CodeUse(NamedTuple, Generic[T]):
    """What one launch runs, and what it gives that in place of the model's arrays and constants."""

    compiled: T
    positions: dict[ir.Buffer, int]
    """For each of the model's arrays, the position of one of the function's."""
    constants: dict[DispatchConstant, ir.Number]


class SharedCode(Generic[T]):
    """Keeps what `finish` makes, since calls of other sizes mostly need the same."""

    def __init__(self, lowering: StagedLowering, finish: Callable[[ModelCode], T]) -> None:
        self._lowering, self._finish = lowering, finish
        self._positions = {buffer: at for at, buffer in enumerate(lowering.function.buffers)}
        self._made: dict[Hashable, tuple[T, Fingerprint]] = {}

    def compile(self, copies: Mapping[Hashable, CodeCopy]) -> dict[Hashable, CodeUse[T]]:
        alike: dict[Hashable, dict[Hashable, CodeCopy]] = {}
        for name, copy in copies.items():
            alike.setdefault(copy.key, {})[name] = copy
        # A wide constant may fold away, whereas a wide argument needs a device with 64-bit numbers.
        widest = 8 if self._lowering.target.f64 and self._lowering.target.i64 else 4
        uses: dict[Hashable, CodeUse[T]] = {}
        for group in alike.values():
            versions = {copy.constants for copy in group.values()}
            columns = zip(*versions, strict=True) if len(versions) > _MOST_VERSIONS else ()
            varying = [
                at for at, each in enumerate(columns) if len(set(each)) > 1 and each[0].type.size <= widest
            ]
            uses.update({name: self._use(copy, varying) for name, copy in group.items()})
        return uses

    def _use(self, copy: CodeCopy, varying: list[int]) -> CodeUse[T]:
        names, values = [*copy.model.constants, _SITE_OFFSET], copy.constants
        fixed = {at: constant for at, constant in enumerate(values) if at not in varying}
        key, left = (copy.key, *fixed.items()), tuple(names[at] for at in varying)
        if key not in self._made:
            folder, views = ir.Rewriter({names[at]: each for at, each in fixed.items()}), {**memory.OWN_VIEWS}
            faults = self._lowering.faults.shifted(folder.value(_SITE_OFFSET))
            body = folder.block(copy.build(faults, views))
            self._made[key] = self._finish(ModelCode(body, copy.workgroup, views, faults, left)), copy.model
        compiled, model = self._made[key]
        pairs = zip(model.buffers, copy.own.buffers, strict=True)
        positions = {theirs: self._positions[ours] for theirs, ours in pairs if ours in self._positions}
        return CodeUse(compiled, positions, {names[at]: values[at].value for at in varying})
