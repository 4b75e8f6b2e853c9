"""Kernels and loops as a CUDA graph, which the device runs with no help from the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.backends.cuda.api import COOPERATIVE, STREAM, address_of, ffi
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
    table: bytes | None
    after: tuple[int, ...]
    label: int | None


class ExecutableGraph:
    """`frame` is the host's copy of the arguments. Each loop's handle is put in `conditions`, for that.

    Kernels that have tables read the frame from device memory, so that a launch changes no node.
    """

    _address = _root = _executable = 0

    def __init__(
        self, driver: CudaDriver, steps: Sequence[Any], frame: bytearray, conditions: list[int]
    ) -> None:
        self._driver, self._context, self._steps = driver, driver.context, steps
        self._frame, self._conditions = ffi.from_buffer(frame), conditions
        self._bytes, self._sent, self._on_host = frame, b"", address_of(self._frame)
        self._tables: dict[bytes, Any] = {}
        self._copies: list[tuple[int, Any, Any]] = []
        """The nodes that take the frame by value, each with its description and what keeps that alive."""
        names = ("cuMemcpyHtoDAsync_v2", "cuGraphExecKernelNodeSetParams_v2", "cuGraphLaunch")
        self._upload, self._update, self._launch = map(self._context.hopeful, names)
        self._instantiate()

    def __del__(self) -> None:
        made = {"cuGraphExecDestroy": self._executable, "cuGraphDestroy": self._root}
        self._driver.dead_code += [pair for pair in made.items() if pair[1]]
        self._driver.garbage += [(self._address, len(self._frame))] * bool(self._address)

    @uninterrupted
    def _instantiate(self) -> None:
        self._root = self._context.make("cuGraphCreate", 0)
        self._add(self._root, self._steps)
        self._executable = self._context.make("cuGraphInstantiateWithFlags", self._root, 0)

    def argument(self, step: SizedKernel) -> Any:
        """Returns what a kernel takes by value, which lives as long as the graph does."""
        if step.table is None:
            return self._frame
        self._address = self._address or self._driver.pool.take(len(self._frame))
        if step.table not in self._tables:
            self._tables[step.table] = ffi.new("char[]", self._address.to_bytes(8, "little") + step.table)
        return self._tables[step.table]

    def _add(self, graph: int, steps: Sequence[Any]) -> None:
        context, nodes = self._context, list[int]()
        for step in steps:
            if isinstance(step, WhileNode):
                condition = context.make("cuGraphConditionalHandleCreate", self._root, context.handle, 0, 0)
                self._conditions[step.condition] = condition
                loop = {"condition": condition, "type": _WHILE, "size": 1, "context": context.handle}
                node = ffi.new("graph_node *", {"type": _CONDITIONAL_NODE, "loop": loop})
            else:
                arguments = ffi.new("void *[1]", [self.argument(step)])
                kernel = [step.kernel.function, step.groups, step.workgroup, 0, arguments]
                node = ffi.new("graph_node *", {"type": _KERNEL_NODE, "kernel": kernel})
            after = [nodes[at] for at in step.after]
            nodes.append(context.make("cuGraphAddNode", graph, after or ffi.NULL, len(after), node))
            if isinstance(step, WhileNode):
                self._add(node.loop.bodies[0], step.body)
                continue
            if step.cooperates:
                context.call("cuGraphKernelNodeSetAttribute", nodes[-1], COOPERATIVE, ffi.new("int[16]", [1]))
            if step.table is None:
                self._copies.append((nodes[-1], ffi.addressof(node.kernel), (node, arguments)))

    def send(self) -> None:
        """Hands the frame to the kernels."""
        executable, now, self._sent = self._executable, bytes(self._bytes), b""
        if self._address and self._upload(self._address, self._on_host, len(now), STREAM):
            self._context.call("cuMemcpyHtoDAsync_v2", self._address, self._on_host, len(now), STREAM)
        for node, description, _ in self._copies:
            if self._update(executable, node, description):
                self._context.call("cuGraphExecKernelNodeSetParams_v2", executable, node, description)
        self._sent = now

    def launch(self) -> None:
        if self._bytes != self._sent:
            self.send()
        if self._launch(self._executable, STREAM):
            self._context.call("cuGraphLaunch", self._executable, STREAM)
