"""The WebGL2 driver: one context, its limits, and the transfers to and from it.

A call is queued for the context's thread. It waits only for a result, or to move an array.
"""

from __future__ import annotations

from treadle import ir
from treadle.backends.base import Bytes, Driver, Executable, Storage
from treadle.backends.webgl2.context import Context
from treadle.backends.webgl2.launch import GlExecutable
from treadle.backends.webgl2.source import GLSL_ES
from treadle.backends.webgl2.textures import GlStorage, Surface, Textures
from treadle.errors import Declined
from treadle.target import Limits

_UNIFORM_BYTES = 16384
"""The block that every device takes."""


def _surface(storage: Storage) -> Surface:
    assert isinstance(storage, GlStorage)
    return storage.surface


class WebGl2Driver(Driver):
    """Raises `Declined` if the machine has no GL."""

    name = "webgl2"

    def __init__(self) -> None:
        self.context = Context(self)
        info = self.context.info
        self.description = f"{info['GL_RENDERER']} (OpenGL {info['GL_VERSION']})"
        self.is_software = self.context.is_software
        self.context.call(self._create_objects)
        self.target = GLSL_ES._replace(
            cuts_loops="llvmpipe" in info["GL_RENDERER"],
            storage_buffers=info["GL_MAX_TEXTURE_IMAGE_UNITS"],
            binding_bytes=min(4 * self.textures.most_words, ir.I32.highest),
        )

    def _create_objects(self) -> None:
        self.textures = Textures(self.context)
        self.uniforms = self.context.gl.buffer(reserve=_UNIFORM_BYTES, dynamic=True)
        self.uniforms.bind_to_uniform_block(0)
        self.survivors = self.context.gl.query(samples=True)
        """Counts the fragments of a draw that were not discarded."""

    def require_context(self) -> None:
        if self.loss:
            raise Declined(self.loss)

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Executable:
        self.require_context()
        return GlExecutable(self, function, self.target.lowered(limits))

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Storage:
        return GlStorage(self.context.call(lambda: self.textures.take(-(-nbytes // 4))), nbytes)

    def release(self, storage: Storage) -> None:
        # Waiting here would hold up a call that Ctrl-C has ended until its draws have.
        if not self.loss:
            self.context.thread.post(lambda: self.textures.give(_surface(storage)))

    def upload(self, storage: Storage, data: Bytes) -> None:
        self.context.call(lambda: self.textures.write(_surface(storage), data))

    def download(self, storage: Storage, out: Bytes) -> None:
        self.context.call(lambda: self.textures.read(_surface(storage), out))

    def copy(self, source: Storage, target: Storage) -> None:
        if source is not target:
            self.context.call(lambda: self.textures.copy(_surface(source), _surface(target)))

    def fill(self, storage: Storage, pattern: bytes) -> None:
        self.context.call(lambda: self.textures.fill(_surface(storage), pattern))

    def trim(self) -> None:
        self.context.call(self.textures.trim)

    def wait(self) -> None:
        self.context.call(self.context.finish)
