"""The compiler's entry point: the passes that make a `Schedule` of a `Graph`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from treadle import ir
from treadle.compiler.analysis.known import Known
from treadle.compiler.builder import ScheduleBuilder
from treadle.compiler.calls import emit_calls
from treadle.compiler.proofs import CodeGenerator, proved
from treadle.compiler.schedule import CompileOptions, Schedule
from treadle.errors import Declined
from treadle.graph.graphs import Graph
from treadle.graph.nodes import Call, Node, Operation, Section, transformed
from treadle.symbolic import Guards
from treadle.target import Target


def compile_graph(
    graph: Graph,
    tier: CodeGenerator,
    options: CompileOptions,
    numbers: Sequence[Any],
    on_device: Collection[int],
    strides: Collection[tuple[int, ir.Strides]] = (),
) -> tuple[Guards, Schedule | str]:
    """Returns the schedule or why the tier declines, and the guards on the inputs under which that holds.

    `numbers` has the value of each input that the compiler may rely on, and None for the others.
    `on_device` has the positions of the inputs that lie on the tier's device, and `strides` those of the
    arrays that are strided.
    """
    builder = ScheduleBuilder(graph, tier, options, numbers, on_device, strides)
    try:
        schedule = run_passes(builder)
    except Declined as reason:
        return builder.guards, str(reason)
    return builder.guards, schedule


def run_passes(builder: ScheduleBuilder, *, emits: bool = True) -> Any:
    """Runs every pass, in order. Unless it `emits`, it returns the `LoweredProgram` before the last."""
    graph, tier, options = builder.graph, builder.tier, builder.options
    nodes = expand(graph.nodes, tier.entry_target(options.limits), builder.known)
    nodes = prove(nodes, builder.plain)
    if not graph.is_program:
        # Such a graph has no control flow, and a fuse scope has chosen its group already.
        return emit_calls(nodes, builder)
    from treadle.compiler.programs.functions import LoweredProgram
    from treadle.compiler.programs.steps import emit_program

    program = LoweredProgram(graph, nodes)
    program.fuse(tier, options)
    program.plan_memory()
    program.lower()
    return emit_program(program, builder) if emits else program


def expand(nodes: list[Node], target: Target | None, known: Known | None = None) -> list[Node]:
    """Replaces each operation by its passes, and each entry by its translation for the device.

    `known` has the lengths that are inputs of the graph, and notes what the operations assume of them.
    """

    def expanded(node: Node) -> list[Node]:
        if isinstance(node, Operation):
            given = node.numbers[: node.lengths]
            lengths = [known.number(each) if known and isinstance(each, ir.Value) else each for each in given]
            return [Section("call", node.name, node.expand(node, cast(list[int], lengths), target))]
        return [replace(node, routine=node.routine.for_target(target)) if isinstance(node, Call) else node]

    return transformed(nodes, expanded)


def prove(nodes: list[Node], plain: Mapping[ir.Value, Any]) -> list[Node]:
    """Gives each call its proof. All nodes are copied, since lowering changes some in place."""
    return transformed(nodes, lambda node: [proved(node, plain) if isinstance(node, Call) else replace(node)])  # type: ignore[type-var]
