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
) -> tuple[Guards, Schedule | str]:
    """The schedule, or why the tier declines, with the guards on the graph's inputs under which that holds.

    `numbers` has the value of each input that the compiler may rely on, and None for the others.
    """
    plain = graph.plain_numbers(numbers)
    builder = ScheduleBuilder(graph, tier, options, on_device, plain)
    try:
        nodes = expand(graph.nodes, tier.entry_target(options.limits), builder.known)
        nodes = prove(nodes, plain)
        if graph.is_program:
            from treadle.compiler.programs.functions import LoweredProgram
            from treadle.compiler.programs.steps import emit_program

            # This fuses the calls, lowers loops and branches to IR, and plans the memory.
            program = LoweredProgram(graph, nodes, tier, options)
            schedule = emit_program(program, builder)
        else:
            schedule = emit_calls(nodes, plain, builder)
    except Declined as reason:
        return builder.guards, str(reason)
    return builder.guards, schedule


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
