"""Compiles a plan for another machine's device, which need not exist here."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.base import Driver
from treadle.backends.webgpu.backend import WEBGPU
from treadle.backends.webgpu.portable import PortableDriver, webgpu_cost
from treadle.errors import Declined, TierError
from treadle.frontend import ParameterSpec
from treadle.graph.nodes import Call, Operation, walk
from treadle.recording.invocations import Invocation
from treadle.recording.recordings import Recording
from treadle.recording.replays import Replay
from treadle.runtime import queue
from treadle.runtime.settings import current, overriding

_REMEDY = (
    "Remove the cause: a browser runs only parallel loops, on 32-bit numbers, within the default limits."
)


class PlannedCall(NamedTuple):
    """What a `Plan` holds: a call that was recorded and compiled, and has not run."""

    recording: Recording
    replay: Replay
    invocation: Invocation
    parameters: Sequence[ParameterSpec]
    signature: inspect.Signature

    def on(self, driver: Driver) -> PlannedCall:
        """Returns the same call, compiled for another device with its default limits. Raises `TierError`."""
        recording, subject, made_with = self.recording, self.invocation.subject, self.replay.settings
        if recording.has_entries and recording.guards.changed():
            raise ValueError(
                f"something that {subject} captures has changed since its plan was made; plan again"
            )
        changes = {"prefer": (driver.name,), "device": driver, "limits": ()}
        with queue.LOCK, overriding(changes | {"fusion": made_with.fusion, "peek": made_with.peek}):
            try:
                return self._replace(replay=recording.replay_for(self.invocation, driver, current()))
            except Declined as reason:
                raise _blamed(recording, driver) or refusal(subject, reason) from None


def large_webgpu() -> PortableDriver:
    """Returns an imaginary device with 64-bit numbers and high limits, but no subgroups."""
    return PortableDriver(
        is_wide=True,
        storage_buffers=1 << 10,
        binding_bytes=(1 << 31) - 1,
        workgroup_size=1024,
        shared_bytes=48 << 10,
    )


def webgpu_costs(replay: Replay) -> list[tuple[int, int]]:
    """Returns the dispatches and the words of the arena that each of a replay's functions takes on WebGPU."""
    return [webgpu_cost(each, replay.driver) for each in replay.lowered.functions.values()]


def refusal(subject: str, reason: object) -> TierError:
    """Returns the error for a plan that not every WebGPU device could run."""
    return TierError(subject, {WEBGPU.name: str(reason)}, _REMEDY)


def _blamed(recording: Recording, driver: Driver) -> TierError | None:
    """Names the first call or operation that the driver declines by itself."""
    from treadle.compiler.pipeline import expand
    from treadle.compiler.proofs import proved

    for step in walk(recording.graph.nodes):
        if isinstance(step, (Call, Operation)):
            try:
                for call in walk(expand([step], driver.entry_target(()))):
                    if isinstance(call, Call):
                        (own := proved(call)).variant.emit(driver, frozenset(), (), own.known())
            except Declined as reason:
                name = f"{step.routine.kind} `{step.name}`" if isinstance(step, Call) else f"`td.{step.name}`"
                return refusal(f"{name} in program `{recording.graph.name}`", reason)
    return None
