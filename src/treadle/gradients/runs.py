"""Records a function's forward run, and makes the backward run that belongs to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.compiler.gradients import pruning, tapes
from treadle.compiler.gradients.rebinding import mapped as renamed
from treadle.compiler.gradients.reversal import Reversal
from treadle.compiler.gradients.uses import numbers_used, written_by
from treadle.gradients.recording import GradientRecorder, differentiating, floats_of, has_floats
from treadle.graph.nodes import Allocate, ArrayName, Carry, Held, Node, walk
from treadle.lang.types import ValueType, scalar_type
from treadle.recording.invocations import is_host_array
from treadle.recording.recorders import ProgramRecorder
from treadle.recording.structures import leaves_of, mapped, parts_of, rebuilt
from treadle.runtime import creation
from treadle.runtime.compiled import compiling
from treadle.runtime.residents import Resident, ResidentView, raw_storage
from treadle.runtime.scalars import Scalar, WeakScalar, Widening, value_type, widened


class ArraySpec:
    """An array that is given a cotangent or has a gradient. `shadow` holds that in the backward run."""

    def __init__(self, leaf: Resident, shadow: Any) -> None:
        self.shape, self.dtype, self.shadow = leaf.shape, leaf.dtype, shadow


class NumberSpec:
    def __init__(self, type: ValueType, numbers: Sequence[ir.Value]) -> None:
        self.type, self.numbers = type, numbers


class BackwardRun(NamedTuple):
    start: list[Node]
    rest: list[Node]
    """Between the two, the arrays among the `seeds` get their cotangents."""
    seeds: tuple[Any, Mapping[str, Any]]
    """The result, and by name the arguments that were written, with a spec for each leaf that has floats."""
    gradients: Any
    """The same for the arguments that the gradient is taken in."""

    def record(self, recorder: ProgramRecorder, cotangents: Sequence[Any], names: Mapping[Any, Any]) -> Any:
        """`cotangents` has one for each spec among the seeds. `names` says where the saved arrays are."""
        recording, names, seeding = GradientRecorder(recorder), dict(names), list[Node]()
        carry = Carry()
        for spec, given in zip(specs_in(self.seeds), cotangents, strict=True):
            if isinstance(spec, NumberSpec):
                carry.numbers += zip(spec.numbers, recording.values_of(given), strict=True)  # type: ignore[arg-type]
            elif given is not None:
                whole = creation.copy(given) if isinstance(given, ResidentView) else given
                seeding.append(tapes.adding(raw_storage(whole), spec.shadow, *floats_of(spec.dtype)))
        specs = (each for each in specs_in(self.gradients) if isinstance(each, ArraySpec))
        arrays = {spec.shadow: recording.unallocated(spec.shape, spec.dtype) for spec in specs}
        names |= {shadow: raw_storage(array) for shadow, array in arrays.items()}
        # A program may record this more than once, and each time needs arrays of its own.
        for node in walk(self.start + self.rest):
            if isinstance(node, Allocate) and node.array not in names:
                names[node.array] = own = ArrayName(node.array.nbytes, node.array.itemsize)
                own.is_blank = node.array.is_blank
        recorder.block += [carry, *renamed([*self.start, *seeding, *self.rest], names), ending := Carry()]

        def gradient(spec: Any) -> Any:
            if isinstance(spec, NumberSpec):
                return recording.held(recorder.scalar_of(spec.type, spec.numbers), ending)
            if not isinstance(spec, ArraySpec):
                return spec
            return made if (made := arrays[spec.shadow]).shape == spec.shape else made.reshape(spec.shape)

        return with_specs(self.gradients, gradient)


class Container(NamedTuple):
    """Stands for a tuple, a bundle or the like among specs, which it could not hold itself."""

    model: Any
    parts: list[Any]


def _as_specs(value: Any, spec_of: Callable[[Any], Any], is_plain: bool = True) -> Any:
    if (parts := parts_of(value)) is None:
        return spec_of(value) if is_plain or isinstance(value, (Resident, Scalar)) else value
    is_plain &= not type(value).__module__.startswith("treadle.")
    return Container(value, [_as_specs(each, spec_of, is_plain) for each in parts])


def with_specs(tree: Any, change: Callable[[Any], Any]) -> Any:
    return (
        rebuilt(tree.model, [with_specs(x, change) for x in tree.parts])
        if isinstance(tree, Container)
        else change(tree)
    )


def specs_in(tree: Any) -> list[Any]:
    if isinstance(tree, (ArraySpec, NumberSpec)):
        return [tree]
    parts = (
        tree.parts
        if isinstance(tree, Container)
        else tree.values()
        if isinstance(tree, dict)
        else tree
        if type(tree) is tuple
        else ()
    )
    return [spec for part in parts for spec in specs_in(part)]


class ForwardRun:
    """Records `run(args)` apart from the program's other nodes. `wrt` has the positions of some arguments."""

    def __init__(
        self,
        recorder: ProgramRecorder,
        run: Callable[[tuple[Any, ...]], Any],
        args: Sequence[Any],
        wrt: Sequence[int],
    ) -> None:
        self._recorder, self._recording = recorder, GradientRecorder(recorder)
        self._originals: dict[Any, Any] = {}
        """An array that is differentiated in has a name of its own meanwhile, as it may be passed twice."""
        self._wide: dict[int, Scalar] = {}
        self._slices: list[tuple[ResidentView, Resident]] = []
        self._shared: set[Any] = set()
        """Those that keep their names, since what is written under one name is read under another."""
        recorder.block.append(entry := Carry())
        while True:
            self._args = tuple(
                mapped(x, lambda leaf: self._variable(leaf, entry)) if at in wrt else x
                for at, x in enumerate(args)
            )
            with differentiating(self._recording):
                self._nodes, self.result = self._recording.recorded(lambda: run(self._args))
            self._written = written_by(self._nodes)
            if not (shared := self._in_conflict()):
                break
            self._shared, self._originals, self._slices = self._shared | shared, {}, []
        self._wrt = [self._args[at] for at in wrt]

    def _in_conflict(self) -> set[Any]:
        """The arrays that are used under several names, and written."""
        bases = {raw_storage(whole): raw_storage(view) for view, whole in self._slices}
        names: dict[Any, set[Any]] = {}
        for name in {array for node in walk(self._nodes) for array in node.mentions()}.union(self._originals):
            original = self._originals.get(name, name)
            names.setdefault(bases.get(original, original), set()).add(name)
        found = {array for array, own in names.items() if len(own) > 1 and not own.isdisjoint(self._written)}
        if not found.isdisjoint(bases.values()):
            raise TypeError(
                "a gradient is taken in a slice of an array that the function also uses otherwise, and "
                "writes; pass the whole array, and slice it inside"
            )
        return found

    def _variable(self, leaf: Any, entry: Carry) -> Any:
        leaf = creation.resident(leaf) if is_host_array(leaf) else leaf
        if not has_floats(leaf):
            return leaf
        if isinstance(leaf, ResidentView):
            self._slices.append((leaf, leaf := creation.copy(leaf)))
        if isinstance(leaf, Resident):
            if raw_storage(leaf) in self._shared:
                return leaf
            made = self._recorder.stand_in(leaf)
            self._originals[own := raw_storage(made)] = original = raw_storage(leaf)
            own.read_only_because = original.read_only_because
            return made
        narrow = self._recording.held(leaf, entry)

        def widen() -> Scalar:
            self._wide[id(weak)] = self._recording.held(widened(leaf), entry)
            return self._wide[id(weak)]

        weak = WeakScalar(narrow, Widening(widen))
        return weak if isinstance(leaf, WeakScalar) else narrow

    def _primals(self, value: Any) -> list[Any]:
        leaves = [
            x
            for leaf in leaves_of(value)
            if has_floats(leaf)
            for x in (leaf, self._wide.get(id(leaf)))
            if x is not None
        ]
        found = (x for leaf in leaves for x in self._recording.primals_of(leaf))
        return [each for each in found if not isinstance(each, ir.Value) or each.type.is_float]

    def written_arguments(self, names: Sequence[str]) -> dict[str, Any]:
        pairs = zip(names, self._args, strict=True)
        whole = (
            (x, mapped(y, lambda leaf: None if isinstance(leaf, (Scalar, ResidentView)) else leaf))
            for x, y in pairs
        )
        return {name: value for name, value in whole if not self._written.isdisjoint(self._primals(value))}

    def differentiate(
        self, written: Mapping[str, Any], capacity: int, *, gives_result: bool
    ) -> tuple[list[Node], BackwardRun, list[Any], bool]:
        """Gives both runs, the numbers that the second takes from the first, and whether it guessed."""
        values_of, seeds = self._recording.values_of, dict[ir.Value, ir.Value]()
        with compiling():
            reversal = Reversal(
                self._nodes,
                self._primals(self._wrt),
                self._primals([self.result, written]),
                self._recorder.pin,
                capacity,
            )

            def seed(leaf: Any) -> Any:
                if not has_floats(leaf):
                    return None
                if isinstance(leaf, Resident):
                    return ArraySpec(leaf, reversal.shadow(*self._primals(leaf)))
                given = [Held("cotangent", each.type) for each in values_of(leaf)]
                seeds.update(zip(values_of(leaf), given, strict=True))
                return NumberSpec(value_type(leaf), given)

            def gradient(leaf: Any) -> Any:
                if isinstance(leaf, Resident):
                    return ArraySpec(
                        leaf, reversal.shadow(*self._primals(leaf) or [ArrayName(raw_storage(leaf).nbytes)])
                    )
                if not isinstance(leaf, Scalar):
                    return type(leaf)(0) if isinstance(leaf, (int, np.number)) else leaf
                # A sum of nothing is -0.0 here.
                totals = [
                    reversal.shadow(x) + 0.0 if x.type.is_float else ir.const(x.type, 0)
                    for x in values_of(leaf)
                ]
                if (wide := self._wide.get(id(leaf))) is None:
                    return NumberSpec(value_type(leaf), totals)
                return NumberSpec(
                    scalar_type(ir.F64), [reversal.shadow(*values_of(wide)) + ir.cast(totals[0], ir.F64)]
                )

            sinks = (
                _as_specs(self.result, seed),
                {name: _as_specs(value, seed) for name, value in written.items()},
            )
            gradients = _as_specs(tuple(self._wrt), gradient)
            forward, start, rest = reversal.runs(seeds)
            wanted = [
                x
                for spec in specs_in(gradients)
                for x in ([spec.shadow] if isinstance(spec, ArraySpec) else ir.leaves(spec.numbers))
            ]
            rest, live = pruning.pruned(rest, set(wanted))
            start, live = pruning.pruned(start, live)
            live.difference_update(seeds.values())
            results = [
                x for leaf in leaves_of(self.result) if isinstance(leaf, Scalar) for x in values_of(leaf)
            ]
            forward, _ = pruning.pruned(
                forward, live.union(results if gives_result else ()), keeps_steps=True
            )
            rest = pruning.finished(rest, ())
            kept = [x.shadow for x in specs_in((sinks, gradients)) if isinstance(x, ArraySpec)]
            kept += (array for node in walk(rest) for array in node.mentions())
            forward = pruning.finished(forward, [*kept, *self._recorder.allocated])
            backward = BackwardRun(
                pruning.finished(start, kept), renamed(rest, self._originals), sinks, gradients
            )
            return (
                renamed(forward, self._originals),
                backward,
                [x for x in numbers_used(rest) if x in live],
                reversal.is_guessed,
            )

    def write_slices_back(self) -> None:
        for view, whole in self._slices:
            if any(self._originals.get(each, each) is raw_storage(whole) for each in self._written):
                view[...] = whole
