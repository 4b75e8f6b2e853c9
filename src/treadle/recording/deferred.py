"""A program that is called inside a fuse scope, where it takes its turn when the scope ends."""

from __future__ import annotations

from typing import Any

from treadle.graph.replays import Replay
from treadle.lang.types import TupleType, scalar_type
from treadle.recording.invocations import Invocation
from treadle.recording.recordings import Recording
from treadle.runtime.calls import Operands
from treadle.runtime.deferral import Command, Recorder


def defer(recorder: Recorder, recording: Recording, replay: Replay, invocation: Invocation) -> Any:
    graph = recording.graph
    if not invocation.is_queued and (graph.results or graph.outputs):
        recorder.refuse(f"waiting for {invocation.subject}, which has nothing resident among its arguments,")
    outputs = recording.prepare(replay, invocation)
    stand_ins = [*graph.arguments, *graph.outputs, *replay.captured]
    invocation.arrays += [*outputs, *replay.captured]

    def run(operands: Operands) -> Any:
        return replay.run(dict(zip(stand_ins, operands.arrays, strict=True)), operands)

    command = Command(graph.name, [storage in replay.written for storage in stand_ins], run)
    result = TupleType([scalar_type(value.type) for value in graph.results]) if graph.results else None
    return recording.result(recorder.command(command, invocation, result), outputs, invocation)
