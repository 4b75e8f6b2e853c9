"""A sequence of kernels and loops as a CUDA graph, which the device runs with no help from the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.backends.cuda.api import COOPERATIVE, STREAM, ffi
from treadle.backends.cuda.code import WhileNode
from treadle.backends.cuda.modules import LoadedKernel
from treadle.locks import uninterrupted

if TYPE_CHECKING:
    from treadle.backends.cuda.driver import CudaDriver

_KERNEL_NODE, _CONDITIONAL_NODE, _WHILE = 0, 13, 1


class SizedKernel(NamedTuple):
    kernel: LoadedKernel
    groups: Sequence[int]
    workgroup: Sequence[int]
    cooperates: bool
    table: bytes
    label: int | None


class ExecutableGraph:
    """Its kernels read their arguments from a frame in device memory, so a launch changes no node.

    It puts the handle of each loop's condition in `conditions`, for the frame.
    """

    _frame = _executable = 0

    def __init__(
        self, driver: CudaDriver, steps: Sequence[Any], frame_bytes: int, conditions: list[int]
    ) -> None:
        self._driver, self._context, self._steps = driver, driver.context, steps
        self._frame_bytes, self._conditions = frame_bytes, conditions
        self._tables: dict[bytes, Any] = {}
        self._instantiate()

    def __del__(self) -> None:
        self._driver.garbage += [self._frame] * bool(self._frame)
        self._driver.dead_code += [("cuGraphExecDestroy", self._executable)] * bool(self._executable)

    @uninterrupted
    def _instantiate(self) -> None:
        self._frame = self._driver.pool.take(self._frame_bytes)
        root = self._context.make("cuGraphCreate", 0)
        try:
            self._add(root, root, self._steps)
            self._executable = self._context.make("cuGraphInstantiateWithFlags", root, 0)
        finally:
            self._context.status("cuGraphDestroy", root)

    def arguments(self, step: SizedKernel) -> Any:
        """Returns what a kernel takes by value, which lives as long as the graph does."""
        if step.table not in self._tables:
            self._tables[step.table] = ffi.new("char[]", self._frame.to_bytes(8, "little") + step.table)
        return self._tables[step.table]

    def _add(self, root: int, graph: int, steps: Sequence[Any]) -> None:
        context, previous = self._context, list[int]()
        for step in steps:
            if isinstance(step, WhileNode):
                condition = context.make("cuGraphConditionalHandleCreate", root, context.handle, 0, 0)
                self._conditions[step.condition] = condition
                loop = {"condition": condition, "type": _WHILE, "size": 1, "context": context.handle}
                node = ffi.new("graph_node *", {"type": _CONDITIONAL_NODE, "loop": loop})
            else:
                arguments = ffi.new("void *[1]", [self.arguments(step)])
                kernel = [step.kernel.function, step.groups, step.workgroup, 0, arguments]
                node = ffi.new("graph_node *", {"type": _KERNEL_NODE, "kernel": kernel})
            previous = [context.make("cuGraphAddNode", graph, previous or ffi.NULL, len(previous), node)]
            if isinstance(step, WhileNode):
                self._add(root, node.loop.bodies[0], step.body)
            elif step.cooperates:
                context.call("cuGraphKernelNodeSetAttribute", *previous, COOPERATIVE, ffi.new("int[16]", [1]))

    def send(self, frame: int) -> None:
        """Copies the frame at this address of the host to the device."""
        self._context.call("cuMemcpyHtoDAsync_v2", self._frame, frame, self._frame_bytes, STREAM)

    def launch(self, frame: int) -> None:
        self.send(frame)
        self._context.call("cuGraphLaunch", self._executable, STREAM)
