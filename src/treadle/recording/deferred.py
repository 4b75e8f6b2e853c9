"""A program that is called inside a fuse scope, where it takes its turn when the scope ends."""

from __future__ import annotations

from typing import Any

from treadle.graph.nodes import Action
from treadle.recording.invocations import Invocation
from treadle.recording.recordings import Recording
from treadle.recording.replays import Replay
from treadle.runtime.deferral import Recorder
from treadle.runtime.operands import Operands


def defer(recorder: Recorder, recording: Recording, replay: Replay, invocation: Invocation) -> Any:
    graph = replay.graph
    if not invocation.is_queued and (graph.results or graph.outputs):
        recorder.refuse(f"waiting for {invocation.subject}, which has nothing resident among its arguments,")
    outputs = recording.prepare(replay, invocation)
    # What it captured is among the operands too, so that the scope can see what is written, and substitute.
    names = [*graph.arguments, *graph.outputs, *replay.captured]

    def run(operands: Operands) -> Any:
        given = dict(zip(names, operands.arrays, strict=True))
        operands.arrays = [given.get(array, array) for array in graph.arrays]
        return replay.executable.run(operands, replay.settings)

    operands = Operands(
        [*invocation.arrays, *outputs, *replay.captured], invocation.numbers, invocation.marks
    )
    writes, types = [array in replay.written for array in names], [value.type for value in graph.results]
    outcome = recorder.command(graph.name, Action(run), operands, writes, types)
    return recording.result(*outcome, outputs, invocation)
