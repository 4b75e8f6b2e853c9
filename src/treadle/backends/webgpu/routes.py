"""The calls that are made for every dispatch and submission, through wgpu's public classes."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.backends.base import Bytes


class Mapping:
    """A staging buffer that is being mapped, for reading or for writing."""

    def __init__(self, buffer: Any, nbytes: int) -> None:
        self.buffer = buffer
        self.nbytes = nbytes
        self.is_stale = True
        """Whether the device may have been lost since it became ready. It cannot if the wait just ended."""

    def ready(self) -> bool:
        """The public classes can only wait, which `bytes` does."""
        return True

    def bytes(self) -> Bytes:
        """Returns the contents, which are valid until `close`."""
        self.buffer.map_sync("READ_NOSYNC", 0, self.nbytes)
        return np.frombuffer(self.buffer.read_mapped(copy=True), np.uint8)

    def put(self, data: Bytes) -> None:
        self.buffer.map_sync("WRITE", 0, self.nbytes)
        self.buffer.write_mapped(data)

    def close(self) -> None:
        self.buffer.unmap()


class Route:
    """`native.NativeRoute` does the same at half the cost. Handles are whatever `handle` gives."""

    def __init__(self, device: Any) -> None:
        self.device = device
        # These are attributes, so that the native route can put its C functions here directly.
        self.set_pipeline: Any = lambda compute, pipeline: compute.set_pipeline(pipeline)
        self.set_bind_group: Any = lambda compute, at, group, _, x: compute.set_bind_group(at, group, x)
        self.dispatch: Any = lambda compute, *groups: compute.dispatch_workgroups(*groups)
        self.dispatch_indirect: Any = lambda compute, *place: compute.dispatch_workgroups_indirect(*place)

    def handle(self, wgpu_object: Any) -> Any:
        return wgpu_object

    def labelled(self, pipeline: Any, label: int | None) -> Any:
        """Returns what `set_pipeline` takes for a program's loop. Only a timed route heeds the label."""
        return self.handle(pipeline)

    def timestamp_writes(self) -> dict[str, Any] | None:
        """Returns that option for a pass that is about to begin."""
        return None

    def offsets(self, offset: int) -> Any:
        return [offset]

    def shader_module(self, code: str) -> Any:
        return self.device.create_shader_module(code=code)

    def begin(self) -> Any:
        return self.device.create_command_encoder()

    def public_encoder(self, encoder: Any) -> Any:
        """Returns the encoder as wgpu's own class, which has the rarer commands too."""
        return encoder

    def begin_compute(self, encoder: Any) -> Any:
        return encoder.begin_compute_pass()

    def end_compute(self, compute: Any) -> None:
        compute.end()

    def copy(self, encoder: Any, source: Any, start: int, target: Any, offset: int, nbytes: int) -> None:
        encoder.copy_buffer_to_buffer(source, start, target, offset, nbytes)

    def clear(self, encoder: Any, buffer: Any, offset: int, nbytes: int) -> None:
        encoder.clear_buffer(buffer, offset, nbytes)

    def write(self, buffer: Any, offset: int, data: Bytes) -> None:
        """It takes effect before the next submission, ahead of commands that are already encoded."""
        self.device.queue.write_buffer(buffer, offset, data)

    def submit(self, encoder: Any) -> None:
        self.device.queue.submit([encoder.finish()])

    def require_device(self) -> None:
        """wgpu only logs a loss, so this asks the device for something that cannot fail otherwise."""
        self.device.create_command_encoder().finish()

    def fence(self) -> None:
        """Asks to be told when the submissions so far have finished. Only then does `poll` count them."""

    def poll(self) -> int:
        """Returns how many submissions have not finished. The public classes can only wait until all have."""
        self.device.queue.on_submitted_work_done_sync()
        return 0

    def abandon(self) -> None:
        """Stops wgpu from freeing anything on any device. The public classes offer no way to do that."""

    def map(self, buffer: Any, nbytes: int, *, writes: bool = False) -> Mapping:
        return Mapping(buffer, nbytes)
