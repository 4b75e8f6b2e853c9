"""A GL context with no window, and its programs. All but `call` and `queue` belongs on its thread."""

from __future__ import annotations

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import glcontext
import moderngl

from treadle.backends.base import Driver, PendingFault, quiet_probing
from treadle.backends.shaders.mesa import loading_drivers_locally
from treadle.backends.webgl2.dialect import UNIFORM_BLOCK, UNIFORM_BYTES, VERSION, sampler_name
from treadle.errors import Declined, DeviceError

T = TypeVar("T")

_GL_VERSION = 330
_MOST_DEVICES = 16
_MOST_ERRORS = 8
_LONGEST_BACKLOG = 256
_LONGEST_WAIT_SECONDS = 0.05
_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader", "software", "basic render")

_COVER = f"""{VERSION}
void main() {{ gl_Position = vec4(vec2(gl_VertexID & 1, gl_VertexID >> 1) * 2.0 - 1.0, 0.0, 1.0); }}
"""


class _Lost(Exception):
    """Raised after a GL error, which leaves no texture that can be trusted."""


class GlThread:
    """The thread on which a context is current. An executor's would be gone before `atexit` waits for it."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="treadle-webgl2", daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._jobs.qsize()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job

    def call(self, work: Callable[[], T]) -> T:
        """Waits for the job. Ctrl-C ends the wait, and the job still runs before any later one."""
        outcomes: list[tuple[Any, BaseException | None]] = []
        (running := threading.Lock()).acquire()

        def job() -> None:
            try:
                outcomes.append((work(), None))
            except BaseException as error:
                outcomes.append((None, error))
            running.release()

        self._jobs.put(job)
        # On Windows, Ctrl-C cannot interrupt a wait, and takes effect only between two of them.
        while not running.acquire(timeout=_LONGEST_WAIT_SECONDS):
            pass
        result: T
        result, error = outcomes.pop()
        if error:
            raise error
        return result

    def post(self, job: Callable[[], None]) -> None:
        """Queues a job that cannot fail, and does not wait for it."""
        self._jobs.put(job)

    def stop(self) -> None:
        self._jobs.put(None)


class GlProgram:
    """A linked pair of shaders. Its uniforms have binding 0, and its samplers the units in their names."""

    def __init__(self, gl: Any, vertex: str, fragment: str) -> None:
        self._program = gl.program(vertex, fragment)
        self._vertices = gl.vertex_array(self._program, [])
        if UNIFORM_BLOCK in self._program:
            self._program[UNIFORM_BLOCK].binding = 0
        for unit in range(gl.info["GL_MAX_TEXTURE_IMAGE_UNITS"]):
            if sampler_name(unit) in self._program:
                self._program[sampler_name(unit)].value = unit

    def draw(
        self,
        framebuffer: Any,
        textures: Sequence[Any],
        mode: int = moderngl.TRIANGLE_STRIP,
        vertices: range = range(4),
        instances: int = 1,
        **uniforms: Any,
    ) -> None:
        """Draws on a framebuffer. By default that shades every texel of it."""
        for name, value in uniforms.items():
            self._program[name].value = value
        for unit, texture in enumerate(textures):
            texture.use(unit)
        framebuffer.use()
        self._vertices.render(mode, len(vertices), vertices.start, instances)


class Context:
    """An OpenGL context and its thread. Raises `Declined` if the machine has none to give."""

    def __init__(self, owner: Driver) -> None:
        self._owner = owner
        self._lost: str | None = None
        self.thread = GlThread()
        self._programs: WeakValueDictionary[tuple[str, str], GlProgram] = WeakValueDictionary()
        try:
            self.thread.call(self._start)
        except Declined:
            self.thread.stop()
            raise

    def _start(self) -> None:
        native, self.gl = _open()
        self.info: dict[str, Any] = self.gl.info
        self.is_software = _is_software(self.info)
        # macOS takes no GLSL ES. What Treadle emits is GLSL 3.30 too.
        takes_es = "GL_ARB_ES3_compatibility" in self.gl.extensions
        self.version = VERSION if takes_es else f"#version {_GL_VERSION} core"
        # moderngl holds the GIL while it waits for the device, which would stop other threads and Ctrl-C.
        self.finish: Callable[[], None] = ctypes.CFUNCTYPE(None)(native.load("glFinish"))
        self._idle = self.gl.simple_framebuffer((1, 1))
        self.uniforms: Any = self.gl.buffer(reserve=UNIFORM_BYTES, dynamic=True)
        self.uniforms.bind_to_uniform_block(0)
        self.survivors: Any = self.gl.query(samples=True)
        """Counts the fragments of a draw that were not discarded."""
        self._forget_errors()

    def _forget_errors(self) -> None:
        """moderngl asks a context or a program for more than some drivers have, which is no fault."""
        for _ in range(_MOST_ERRORS):
            if self.gl.error == "GL_NO_ERROR":
                return

    def _checked(self, work: Callable[[], T]) -> T:
        if self._lost:
            raise _Lost(self._lost)
        try:
            return work()
        except moderngl.Error as error:
            raise DeviceError(f"the GL driver refused a command: {error}") from None
        finally:
            self.collect()
            self.check()

    def queue(self, work: Callable[[], int]) -> PendingFault:
        """Queues work that gives a fault code. It waits only if the thread is far behind."""
        fault = PendingFault(self._owner)

        def job() -> None:
            try:
                fault.code = self._checked(work)
            except _Lost as error:
                # The next `call` reports it, under the queue's lock.
                self._lost = str(error)
            except Exception as error:
                fault.error, fault.code = error, 1

        if self._owner.loss or self.thread.backlog > _LONGEST_BACKLOG:
            self.call(lambda: None)
        self.thread.post(job)
        return fault

    def call(self, work: Callable[[], T]) -> T:
        """Runs on the context's thread, and raises whatever GL has to complain of."""
        if self._owner.loss:
            raise DeviceError(self._owner.loss)
        try:
            return self.thread.call(lambda: self._checked(work))
        except _Lost as error:
            self._owner.lose(str(error))
            self.thread.stop()
            raise DeviceError(self._owner.loss) from None

    def settle(self) -> None:
        """Waits for a user's shader on a software driver, whose next command would wait holding the GIL."""
        if self.is_software:
            self.finish()

    def collect(self) -> None:
        """Frees what nothing holds. moderngl keeps binding a framebuffer that is freed while bound."""
        if self.gl.objects:
            self._idle.use()
            self.gl.gc()

    def check(self) -> None:
        if (error := self.gl.error) == "GL_OUT_OF_MEMORY":
            raise MemoryError("the GL device is out of memory; destroy Residents, or use smaller arrays")
        if error != "GL_NO_ERROR":
            raise _Lost(f"the GL device was lost with all that it held: its driver reported {error}")

    def program(self, fragment: str, vertex: str = _COVER) -> GlProgram:
        """Compiles GLSL ES 3.00. A program is shared for as long as anyone holds it. Raises `Declined`."""
        found = self._programs.get((vertex, fragment))
        if found is None:
            self.check()
            sources = (source.replace(VERSION, self.version, 1) for source in (vertex, fragment))
            try:
                found = self._programs[vertex, fragment] = GlProgram(self.gl, *sources)
            except moderngl.Error as error:
                raise Declined(f"the device's shader compiler could not build it: {error}") from None
            finally:
                self._forget_errors()
        return found


def _is_software(info: dict[str, Any]) -> bool:
    return any(name in info["GL_RENDERER"].lower() for name in _SOFTWARE)


def _create(**settings: Any) -> tuple[Any, Any]:
    """Returns the platform's context, and moderngl's over it. With a `device_index` it is EGL's."""
    backend = glcontext.get_backend_by_name("egl") if settings else glcontext.default_backend()
    native = backend(mode="standalone", glversion=_GL_VERSION, **settings)
    # moderngl makes its latest context the default, which belongs to the user's own code and thread.
    store = vars(moderngl)["_store"]
    default = store.default_context
    try:
        gl = moderngl.create_context(_GL_VERSION, standalone=True, context=native)
    finally:
        store.default_context = default
    gl.gc_mode = "context_gc"
    return native, gl


def _create_egl(device: int) -> tuple[Any, Any]:
    return _create(device_index=device, libgl="libGL.so.1", libegl="libEGL.so.1")


def _open_egl() -> tuple[Any, Any]:
    """Opens the first hardware device that works, or else the first software one."""
    if os.environ.get("GLCONTEXT_DEVICE_INDEX"):
        return _create_egl(0)
    software = []
    for device in range(_MOST_DEVICES):
        try:
            native, gl = _create_egl(device)
        except Exception:
            continue
        if not _is_software(gl.info):
            return native, gl
        software.append(device)
        gl.release()
    # With none, trying the first again gives the reason.
    return _create_egl(software[0] if software else 0)


def _open() -> tuple[Any, Any]:
    has_egl = sys.platform not in ("darwin", "win32", "cygwin")
    try:
        with quiet_probing(), loading_drivers_locally():
            return _open_egl() if has_egl else _create()
    except Exception as error:  # glcontext raises nothing more specific.
        remedy = "libEGL and libGL with a driver for them" if has_egl else "a graphics driver"
        raise Declined(f"no OpenGL 3.3 context could be made; install {remedy} ({error})") from None
