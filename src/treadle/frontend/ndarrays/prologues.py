"""Finishes a function that has arrays of its own, and splits off what the host computes before each call.

That is the sizes of those arrays, the guards, and arithmetic on Python's floats whose result is narrower.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.interface import Interface, OwnArray, ReturnedArray
from treadle.frontend.ndarrays import carried, results
from treadle.frontend.ndarrays.references import Resolver
from treadle.frontend.ndarrays.storage import Reference
from treadle.frontend.values import ArrayView
from treadle.ir.encoding import encode


class Finisher:
    def __init__(self, b: Builder, function: ir.Function, returned: results.Results | None) -> None:
        self._builder, self._function, self._returned = b, function, returned
        self._on_host: dict[ir.Value, int] = {}
        self._on_device: dict[ir.Value, int] = {}
        self._choosers: dict[ir.Value, int] = {}
        self._resolver: Resolver | None = None
        self._own: list[ir.Buffer] = []
        self._tree = returned.tree if returned else 0

    def resolved(self) -> ir.Function:
        """Gives the function with no references. Its own arrays, and their extents, come last."""
        b, function = self._builder, self._function
        views = self._returned.arrays if self._returned else []
        exported = [view.buffer for view in views if isinstance(view.buffer, Reference)]
        guards = ir.TRUE
        for guard in b.sizes.guards:
            guards &= guard
        self._place(guards)
        if b.arrays.has_references:  # Most functions have none.
            self._resolver = resolver = Resolver(function.body, b.arrays.numbers, exported)
            used = {each.buffer for each in ir.walk(resolver.body) if isinstance(each, ir.Access)}
            used.update(filter(None, map(resolver.only_buffer, exported)))
            made = (each for each in resolver.buffers.values() if each not in b.arrays.numbers)
            self._own = [each for each in made if each.space == "storage" and each in used]
            function = replace(function, body=resolver.body, results=resolver.values(function.results))
        self._tree = self._described(self._tree)
        extents = (*self._choosers, *reversed(self._on_device))
        extents = self._resolver.values(extents) if self._resolver else extents
        self._arrays = tuple(OwnArray(tuple(map(self._on_the_host, x.shape)), x.itemsize) for x in self._own)
        return replace(
            function,
            buffers=(*function.buffers, *self._own, *filter(None, [b.arrays.log])),
            results=(*function.results, *extents),
        )

    def _on_the_host(self, value: ir.Value) -> int:
        return self._on_host.setdefault(value, len(self._on_host))

    def _place(self, value: ir.Value) -> int:
        if self._builder.sizes.is_on_host(value):
            return self._on_the_host(value)
        return self._on_device.setdefault(value, -1 - len(self._on_device))

    def _described(self, tree: Any) -> Any:
        if not isinstance(tree, ArrayView):
            return list(map(self._described, tree)) if isinstance(tree, list) else tree
        arguments, buffer = self._builder.arrays.arguments, tree.buffer
        if isinstance(buffer, Reference):
            assert self._resolver
            if (found := self._resolver.only_buffer(buffer)) is None:
                return None
            buffer = found
        assert isinstance(buffer, ir.Buffer)
        dtype: str | int = tree.element.dtype.str
        if tree.element.dtype.names:
            alike = [x for x, views in arguments.items() if views[0].element == tree.element]
            if not alike:
                remedy = "Pass an array of them to be filled."
                raise self._builder.error(f"a new array of {tree.element} cannot be returned", remedy)
            dtype = self._function.buffers.index(alike[0])
        steps, origins = carried.steps_of(tree), self._returned.origins[tree] if self._returned else []
        chooser: ir.Value = ir.const(ir.I32, -1)
        for at, (_, is_it) in enumerate(origins):
            chooser = ir.select(is_it, at, chooser)
        places = {each: at for at, each in enumerate(self._function.buffers)}
        return ReturnedArray(
            buffer=[*self._function.buffers, *self._own].index(buffer),
            dtype=dtype,
            extents=tuple(map(self._on_the_host, buffer.shape)),
            shape=tuple(map(self._place, tree.shape)),
            starts=tuple(map(self._place, tree.at([ir.ZERO] * len(tree.shape)))),
            steps=tuple(tuple(map(self._place, row)) for row in steps),
            element_shape=tree.element.shape,
            argument=arguments[buffer].index(tree) if tree in arguments.get(buffer, ()) else None,
            is_read_only=tree.is_read_only,
            chooser=self._choosers.setdefault(chooser, len(self._choosers)) if origins else None,
            choices=tuple(
                (places[x], at)
                for x, views in arguments.items()
                for at, y in enumerate(views)
                if y in dict(origins)
            ),
        )

    def split(self, function: ir.Function, given: Sequence[ir.Param]) -> tuple[ir.Function, Interface | None]:
        """`given` has the parameters as they were declared, some of which `function` has since narrowed."""
        capacities = self._builder.arrays.capacities
        extents = [extent for buffer in self._own for extent in buffer.shape if extent.args]
        pairs = zip(function.params, given, strict=True)
        as_given = ir.Rewriter({ours: ir.cast(theirs, ours.type) for ours, theirs in pairs})
        floats = _narrowed_floats(self._builder, function, as_given)
        derived: dict[ir.Value, ir.Param] = {x: ir.Param("derived", x.type) for x in (*extents, *floats)}
        derived |= {each: each for each in capacities}
        if not (
            derived
            or self._own
            or self._builder.arrays.log
            or self._returned
            or len(self._on_host) > 1
            or ir.TRUE not in self._on_host
        ):
            return function, None
        now = derived | dict(zip(given, function.params, strict=True))
        renamed = {x: replace(x, shape=tuple(now.get(y, y) for y in x.shape)) for x in self._own}
        rewriter = ir.BufferRenamer(renamed)
        rewriter.mapping.update(derived)
        made = rewriter.function(function)
        used = set(ir.leaves([*ir.roots(made.body), *made.results]))
        passed = [at for at, param in enumerate(function.params) if param in used or param.type is not ir.F64]
        places = tuple(map(self._on_the_host, as_given.values(derived)))
        inputs, computed = (*given, *capacities), tuple(self._on_host)
        read = set(ir.leaves(computed))
        interface = Interface(
            prologue=encode(ir.Function("prologue", (), tuple(x for x in inputs if x in read), [], computed)),
            inputs=tuple(at for at, param in enumerate(inputs) if param in read),
            capacities=len(capacities),
            passed=tuple(passed),
            derived=places,
            param_types=tuple(param.type for param in function.params),
            arrays=self._arrays,
            choosers=len(self._choosers),
            prints=tuple(self._builder.arrays.prints),
            result=self._tree,
        )
        params = (*(function.params[at] for at in passed), *derived.values())
        buffers = tuple(renamed.get(buffer, buffer) for buffer in made.buffers)
        return replace(made, buffers=buffers, params=params), interface


def _narrowed_floats(b: Builder, function: ir.Function, given: ir.Rewriter) -> list[ir.Value]:
    """Finds what the function computes from its arguments in `f64`, and then uses only in a narrower type."""
    values = ir.postorder([*ir.roots(function.body), *function.results])
    return [
        value
        for value in values
        if value.args and value.args[0].type is ir.F64 and value.type is not ir.F64 and value.static
        if all(map(b.sizes.is_on_host, ir.leaves([given.value(value)])))
    ]
