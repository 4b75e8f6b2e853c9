"""Turns `CudaCode` into a function that queues its kernels. It uses no part of the compiler."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.backends.base import WHOLE_LOOP, Counters, Launch
from treadle.backends.cuda.api import COOPERATIVE, STREAM, address_of, ffi
from treadle.backends.cuda.code import CudaCode, KernelLaunch, WhileNode
from treadle.backends.cuda.graphs import ExecutableGraph, SizedKernel
from treadle.errors import Declined
from treadle.symbolic import evaluate

if TYPE_CHECKING:
    from treadle.backends.cuda.driver import CudaDriver

_WAVES = 4
"""A striding kernel gets this many times the workgroups that run at once, which evens uneven tiles out."""
_COOPERATING_PER_MULTIPROCESSOR = 2


class LoadedKernels:
    """The kernels of one `CudaCode`, which its launches for all sizes share. Raises `Declined`."""

    def __init__(self, driver: CudaDriver, code: CudaCode) -> None:
        self._driver, self._code = driver, code
        self._kernels = driver.loader.load(code.modules)
        self._layout = struct.Struct(code.frame)
        self._frame = ffi.new("char[]", self._layout.size)

    def launch(self, numbers: Sequence[Any]) -> Launch:
        driver, code = self._driver, self._code
        driver.state.reserve_partials(
            max((evaluate(each, numbers) for each in code.partial_bytes), default=0)
        )
        steps, conditions = self._sized(code.steps, numbers), [0] * code.conditions
        parts: list[tuple[int | None, Callable[[], None]]]
        if code.is_graph:
            graph = ExecutableGraph(driver, steps, self._layout.size, conditions)
            parts = [(WHOLE_LOOP, functools.partial(graph.launch, address_of(self._frame)))]
            if driver.timer and WhileNode not in map(type, steps):
                parts = [(None, functools.partial(graph.send, address_of(self._frame)))]
                parts += ((each.label, self._launcher(each, graph.arguments(each))) for each in steps)
        else:
            parts = [(each.label, self._launcher(each, self._frame)) for each in steps]
        enqueuers = [driver.timer.timed(*part) if driver.timer else part[1] for part in parts]
        return code.launch(self._runner(enqueuers, conditions))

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
            capacity = kernel.capacity(math.prod(step.workgroup))
            if step.is_cooperative and not context.can_cooperate:
                raise Declined("the device, as it is shared, cannot launch cooperative kernels")
            most = min(capacity, _COOPERATING_PER_MULTIPROCESSOR * context.multiprocessors)
            groups[0] = min(groups[0], most if step.is_cooperative else _WAVES * capacity)
        label = WHOLE_LOOP if step.is_cooperative else next((label for label, _ in step.labels), None)
        cooperates = step.is_cooperative and groups[0] > 1
        return SizedKernel(kernel, groups, step.workgroup, cooperates, step.table, label)

    def _launcher(self, step: SizedKernel, argument: Any) -> Callable[[], None]:
        context, function = self._driver.context, step.kernel.function
        attribute = ffi.new("launch_attribute *", {"id": COOPERATIVE, "value": 1})
        config = ffi.new(
            "launch_config *", [step.groups, step.workgroup, 0, STREAM, attribute, step.cooperates]
        )
        arguments, launch, null = ffi.new("void *[1]", [argument]), context.library.cuLaunchKernelEx, ffi.NULL

        def enqueue(kept: object = (attribute, argument, step)) -> None:
            # The thread mostly has the right context. If not, the launch fails with no harm done.
            if launch(config, function, arguments, null):
                context.call("cuLaunchKernelEx", config, function, arguments, null)

        return enqueue

    def _runner(self, enqueuers: Sequence[Callable[[], None]], conditions: list[int]) -> Callable[..., Any]:
        """This is the hottest path there is, so whatever can be is looked up beforehand."""
        code, stream, state = self._code, self._driver.stream, self._driver.state
        pack, frame, own = self._layout.pack_into, ffi.buffer(self._frame), state.addresses
        faults, result_types, sound, partners = code.faults, code.results, (0,) * code.calls, stream.partners

        def enqueue_all() -> None:
            for enqueue in enqueuers:
                enqueue()

        enqueue = enqueuers[0] if len(enqueuers) == 1 else enqueue_all

        def run(*passed: Any, kept: object = self) -> tuple[Any, ...]:
            outcome: tuple[Any, ...] = sound
            tag = 0
            if result_types:
                results, tag = state.new_numbers(result_types)
                passed += tuple([result.address for result in results])
                outcome += tuple(results)
            if faults:
                state.make_room(faults)
            pack(frame, 0, *passed, state.next_fault, tag, *own, *conditions)
            if faults:
                # The note comes before the launch, so that no later call is misled if Ctrl-C falls between.
                outcome = state.expect(len(sound), faults) + outcome[len(sound) :]
            if partners:
                stream.among(passed, enqueue)
            else:
                enqueue()
            Counters.submissions += 1
            return outcome

        def run_strided(*passed: Any) -> tuple[Any, ...]:
            return run(
                *[x for at, each in enumerate(passed) for x in (each if at in code.strided else (each,))]
            )

        return run_strided if code.strided else run
