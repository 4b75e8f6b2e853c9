"""A plan for a machine that is not this one. No device is needed."""

from __future__ import annotations

from treadle.backends.base import Driver
from treadle.backends.cpu.driver import HOST
from treadle.backends.webgpu.portable import BrowserDriver, PortableDriver
from treadle.compiler.pipeline import expand
from treadle.compiler.proofs import proved
from treadle.errors import Declined, TierError
from treadle.graph.nodes import Call, Operation, walk
from treadle.recording.plans import Plan
from treadle.recording.recordings import Recording
from treadle.runtime import queue
from treadle.runtime.settings import current, overriding

_REMEDY = (
    "Remove the cause: a browser runs only parallel loops, on 32-bit numbers, within the default limits."
)


def for_webgpu(plan: Plan, *, is_wide: bool = False) -> Plan:
    """Within the default limits, and with 64-bit numbers only if `is_wide`. Raises `TierError`."""
    return _for(plan, PortableDriver(is_wide=is_wide))


def for_browsers(plan: Plan) -> Plan:
    """As `for_webgpu`, with shaders that browsers accept too. Raises `TierError`."""
    return _for(plan, BrowserDriver())


def for_large_webgpu(plan: Plan) -> Plan:
    """Raises `TierError`."""
    return _for(plan, large_webgpu())


def large_webgpu() -> PortableDriver:
    """A device with 64-bit numbers and high limits, but still no subgroups."""
    return PortableDriver(
        is_wide=True,
        storage_buffers=1 << 10,
        binding_bytes=(1 << 31) - 1,
        workgroup_size=1024,
        shared_bytes=48 << 10,
    )


def for_cpu(plan: Plan) -> Plan:
    return _for(plan, HOST)


def refusal(subject: str, reason: object) -> TierError:
    """For what has no form on every WebGPU device."""
    return TierError(subject, {"webgpu": str(reason)}, _REMEDY)


def _for(plan: Plan, driver: Driver) -> Plan:
    made_with, invocation, recording = plan._replay.settings, plan._invocation, plan._recording
    if recording.has_entries and recording.guards.changed():
        raise ValueError(
            f"something that {invocation.subject} captures has changed since its plan was made; plan again"
        )
    changes = {"prefer": (driver.name,), "device": driver, "limits": ()}
    with queue.LOCK, overriding(changes | {"fusion": made_with.fusion, "peek": made_with.peek}):
        try:
            replay = recording.replay_for(invocation, driver, current())
        except Declined as reason:
            raise _blamed(recording, driver) or refusal(invocation.subject, reason) from None
        return Plan(recording, replay, invocation, plan._parameters)


def _blamed(recording: Recording, driver: Driver) -> TierError | None:
    """Names the first call or operation that the driver declines by itself."""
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
