"""Turns `CudaCode` into a function that queues its kernels. It uses no part of the compiler."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.backends.base import WHOLE_LOOP, Launch
from treadle.backends.cuda.api import COOPERATIVE, STREAM, ffi
from treadle.backends.cuda.code import CudaCode, KernelLaunch, WhileNode
from treadle.backends.cuda.graphs import ExecutableGraph, SizedKernel
from treadle.errors import Declined
from treadle.symbolic import evaluate

if TYPE_CHECKING:
    from treadle.backends.cuda.driver import CudaDriver
    from treadle.backends.cuda.timestamps import EventTimer

_ADDRESS = operator.attrgetter("address")
_WARM = 32
"""After this many runs, kernels that were launched one by one become a graph, which costs the host less."""
_WAVES = 4
"""A striding kernel gets this many times the workgroups that run at once, which evens uneven tiles out."""
_COOPERATING_PER_MULTIPROCESSOR = 2


class LoadedKernels:
    """The kernels of one `CudaCode`, which its launches for all sizes share. Raises `Declined`."""

    def __init__(self, driver: CudaDriver, code: CudaCode) -> None:
        self._driver, self._code = driver, code
        self._kernels = driver.loader.load(code.modules)
        self._layout = struct.Struct(code.frame)
        self._frame = bytearray(self._layout.size)

    def launch(self, numbers: Sequence[Any]) -> Launch:
        driver, code = self._driver, self._code
        driver.state.reserve_partials(
            max((evaluate(each, numbers) for each in code.partial_bytes), default=0)
        )
        steps, conditions = self._sized(code.steps, numbers), [0] * code.conditions
        if driver.timer:
            return code.launch(self._runner(self._timed(driver.timer, steps, conditions), conditions))
        if code.is_graph:
            graph = ExecutableGraph(driver, steps, self._frame, conditions)
            return code.launch(self._runner(graph.launch, conditions))
        one_by_one = _in_turn([self._launcher(each, ffi.from_buffer(self._frame)) for each in steps])
        as_graph = functools.partial(ExecutableGraph, driver, steps, self._frame, conditions)
        return code.launch(self._runner(one_by_one, conditions, as_graph if steps else None))

    def _timed(self, timer: EventTimer, steps: list[Any], conditions: list[int]) -> Callable[[], None]:
        graph = ExecutableGraph(self._driver, steps, self._frame, conditions)
        if WhileNode in map(type, steps):
            return timer.timed(WHOLE_LOOP, graph.launch)
        kernels = (timer.timed(each.label, self._launcher(each, graph.argument(each))) for each in steps)
        return _in_turn([graph.send, *kernels])

    def _sized(self, steps: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        return [
            each._replace(body=self._sized(each.body, numbers))
            if isinstance(each, WhileNode)
            else self._sized_kernel(each, numbers)
            for each in steps
        ]

    def _sized_kernel(self, step: KernelLaunch, numbers: Sequence[Any]) -> SizedKernel:
        context, kernel = self._driver.context, self._kernels[step.module]
        # A reduction over nothing has its result to leave all the same.
        groups = [max(evaluate(each, numbers), 1) for each in step.groups]
        if step.strides and groups[0] > 1:
            capacity = kernel.resident(math.prod(step.workgroup)) * context.multiprocessors
            if step.is_cooperative and not context.can_cooperate:
                raise Declined("the device, as it is shared, cannot launch cooperative kernels")
            most = min(capacity, _COOPERATING_PER_MULTIPROCESSOR * context.multiprocessors)
            groups[0] = min(groups[0], most if step.is_cooperative else _WAVES * capacity)
        label = WHOLE_LOOP if step.is_cooperative else next((label for label, _ in step.labels), None)
        cooperates = step.is_cooperative and groups[0] > 1
        return SizedKernel(kernel, groups, step.workgroup, cooperates, step.table, step.after, label)

    def _launcher(self, step: SizedKernel, argument: Any) -> Callable[[], None]:
        context, function = self._driver.context, step.kernel.function
        attribute = ffi.new("launch_attribute *", {"id": COOPERATIVE, "value": 1})
        config = ffi.new(
            "launch_config *", [step.groups, step.workgroup, 0, STREAM, attribute, step.cooperates]
        )
        arguments, launch, null = (
            ffi.new("void *[1]", [argument]),
            context.hopeful("cuLaunchKernelEx"),
            ffi.NULL,
        )

        def enqueue(kept: object = (attribute, argument, step)) -> None:
            if launch(config, function, arguments, null):
                context.call("cuLaunchKernelEx", config, function, arguments, null)

        return enqueue

    def _runner(
        self,
        enqueue: Callable[[], None],
        conditions: list[int],
        as_graph: Callable[[], ExecutableGraph] | None = None,
    ) -> Callable[..., Any]:
        """This is the hottest path there is, so whatever can be is looked up beforehand."""
        code, stream, state = self._code, self._driver.stream, self._driver.state
        pack, frame, own = self._layout.pack_into, self._frame, state.addresses
        faults, result_types, sound, partners = code.faults, code.results, (0,) * code.calls, stream.partners
        cold_runs, one_by_one = itertools.count(), enqueue

        def warm_up() -> None:
            nonlocal enqueue
            if as_graph and next(cold_runs) >= _WARM:
                enqueue = as_graph().launch
            one_by_one()

        enqueue = warm_up if as_graph else enqueue

        def run_plain(*passed: Any, kept: object = self) -> tuple[Any, ...]:
            pack(frame, 0, *passed, 0, 0, *own, *conditions)
            if partners:
                stream.among(passed, enqueue)
            else:
                enqueue()
            return sound

        def run_with_outcome(*passed: Any, kept: object = self) -> tuple[Any, ...]:
            results, tag = state.new_numbers(result_types) if result_types else ((), 0)
            first_fault = state.make_room(faults) if faults else 0
            pack(frame, 0, *passed, *map(_ADDRESS, results), first_fault, tag, *own, *conditions)
            # The note comes before the launch, so that no later call is misled if Ctrl-C falls between.
            outcome = state.expect(len(sound), faults) if faults else sound
            if partners:
                stream.among(passed, enqueue)
            else:
                enqueue()
            return *outcome, *results

        run = run_with_outcome if faults or result_types else run_plain

        def run_strided(*passed: Any) -> tuple[Any, ...]:
            return run(
                *[x for at, each in enumerate(passed) for x in (each if at in code.strided else (each,))]
            )

        return run_strided if code.strided else run


def _in_turn(enqueuers: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def enqueue_all() -> None:
        for enqueue in enqueuers:
            enqueue()

    return enqueuers[0] if len(enqueuers) == 1 else enqueue_all
