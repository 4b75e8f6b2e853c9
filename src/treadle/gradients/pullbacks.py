"""What `td.vjp` gives beside the result: the backward run, and the arrays that were saved for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.compiler.gradients import tapes
from treadle.compiler.gradients.rebinding import mapped as renamed
from treadle.frontend import ParameterSpec
from treadle.gradients.recording import GradientRecorder
from treadle.gradients.runs import ArraySpec, BackwardRun, Container, NumberSpec
from treadle.graph.nodes import Allocate, ArrayName, Held, Node
from treadle.lang.gradients import differentiator
from treadle.programs.decorator import Program
from treadle.recording.invocations import annotated, is_host_array, is_plain
from treadle.recording.recorders import ProgramRecorder, recorder_now
from treadle.recording.results import on_the_host
from treadle.recording.structures import parts_of
from treadle.runtime import calls, creation
from treadle.runtime.residents import Resident, array_view, raw_storage
from treadle.runtime.scalars import Scalar


def pullback(saved: Any, cotangents: Any) -> Any:
    """Gives the backward program its name and its parameters."""


class _BackwardProgram(Program):
    def __init__(self, run: BackwardRun, names: Sequence[Any], is_single: bool) -> None:
        super().__init__(pullback, {})
        self.run, self._names, self._is_single = run, names, is_single

    def _run_function(self, args: tuple[Any, ...]) -> Any:
        recorder, (saved, cotangents) = recorder_now(), args
        assert recorder

        def record() -> Any:
            given = [creation.resident(x) if is_host_array(x) else x for x in cotangents]
            return self.run.record(
                recorder, given, dict(zip(self._names, map(raw_storage, saved), strict=True))
            )

        made = GradientRecorder(recorder).opaque(record, "a gradient") if differentiator.get() else record()
        return made[0] if self._is_single else made

    def _eagerly(self, args: tuple[Any, ...]) -> Any:
        return self._replayed(args)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pullback:
    """The backward run of one call, which a function from `td.vjp` gives beside its result.

    It may be called many times, and later changes to that call's arguments do not affect it.
    """

    _program: _BackwardProgram
    _saved: tuple[Resident, ...]
    _stays: bool = True
    """Whether the forward call had anything resident, so that the gradients are too."""

    def __treadle_parts__(self) -> tuple[Any, ...]:
        return self._saved

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Pullback:
        return dataclasses.replace(self, _saved=parts)

    def __repr__(self) -> str:
        return "<treadle pullback>"

    def __call__(self, d_result: Any = None, /, **d_written: Any) -> Any:
        """Gives a loss's gradient with respect to the parameters that `wrt` named.

        `d_result` is the loss's gradient with respect to the function's result. The gradient with respect to
        an array that the function wrote goes by that parameter's name, as in `pullback(out=d_out)`. One that
        is left out counts as zero.
        """
        result, written = self._program.run.seeds
        for name in d_written.keys() - written.keys():
            others = f"it wrote only {', '.join(written)}" if written else "it wrote none"
            raise TypeError(
                f"the pullback is given a cotangent for `{name}`, which is no array of floats that the "
                f"function wrote; {others}"
            )
        given = [*_cotangents("the result", result, d_result)]
        given += (
            x for name, tree in written.items() for x in _cotangents(f"`{name}`", tree, d_written.get(name))
        )
        made = self._program(self._saved, tuple(given))
        if (
            self._stays
            or recorder_now()
            or any(isinstance(x, Resident) or (isinstance(x, Scalar) and not is_plain(x)) for x in given)
        ):
            return made
        calls.wait()
        return on_the_host(made)


def _cotangents(subject: str, tree: Any, given: Any) -> Iterator[Any]:
    """Yields one for each spec in a tree."""
    if isinstance(tree, Container):
        parts = [None] * len(tree.parts) if given is None else parts_of(given)
        if parts is None or len(parts) != len(tree.parts):
            raise TypeError(
                f"the cotangent of {subject} must have {len(tree.parts)} parts; give None for a zero"
            )
        for pair in zip(tree.parts, parts, strict=True):
            yield from _cotangents(subject, *pair)
    elif isinstance(tree, NumberSpec):
        if given is not None and np.shape(given) != tree.type.shape and not isinstance(given, Scalar):
            raise ValueError(
                f"the cotangent of {subject} must have the shape {tree.type.shape}, not {np.shape(given)}"
            )
        zero = tree.type.build([0] * tree.type.count)
        yield annotated(
            "the pullback", ParameterSpec(subject.strip("`"), tree.type), zero if given is None else given
        )
    elif isinstance(tree, ArraySpec):
        yield None if given is None else _array(subject, tree, given)


def _array(subject: str, spec: ArraySpec, given: Any) -> Any:
    array = np.asarray(given) if (found := array_view(given)) is None else found
    if array.shape != spec.shape:
        raise ValueError(f"the cotangent of {subject} must have the shape {spec.shape}, not {array.shape}")
    if array.dtype != spec.dtype and (isinstance(array, Resident) or array.dtype.kind not in "biuf"):
        raise TypeError(
            f"the cotangent of {subject} must hold {spec.dtype}, not {array.dtype}; convert it first"
        )
    return array if isinstance(array, Resident) else array.astype(spec.dtype, copy=False)


def with_pullback(
    recorder: ProgramRecorder,
    forward: list[Node],
    run: BackwardRun,
    numbers: Sequence[ir.Value],
    *,
    is_single: bool,
) -> Pullback:
    """Records the forward run so that it keeps, in arrays of their own, all that the backward run reads."""
    recording = GradientRecorder(recorder)
    if numbers:
        slots, own = ArrayName.blank(8 * len(numbers), 8), [Held("saved", each.type) for each in numbers]
        forward = [*forward, Allocate(slots), tapes.moving_numbers(slots, ir.ZERO, numbers, saves=True)]
        # A number that the backward run also assigns must be fetched into itself.
        own = [x if isinstance(x, Held) else y for x, y in zip(numbers, own, strict=True)]
        rest = renamed(run.rest, {}, ir.Rewriter(dict(zip(numbers, own, strict=True))).value)
        run = run._replace(rest=[tapes.moving_numbers(slots, ir.ZERO, own, saves=False), *rest])
    names = [x for x in recording.outside(run.start + run.rest) if isinstance(x, ArrayName)]
    private = {x.array for x in forward if isinstance(x, Allocate) and x.array not in recorder.allocated}
    saved, moved = [], {}
    for name in names:
        shape, _, word = view = tapes.in_words(name)
        assert word
        saved.append(made := recording.unallocated(shape, word.dtype, name.is_blank or name not in private))
        storage = raw_storage(made)
        storage.itemsize = max(storage.itemsize, name.itemsize)
        if name in private:
            moved[name] = storage
        else:
            forward = [*forward, Allocate(storage), tapes.copying(name, storage, view)]
    recorder.block += renamed(forward, moved)
    return Pullback(_BackwardProgram(run, names, is_single), tuple(saved))
