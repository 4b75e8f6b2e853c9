"""`td.load`, and the callable that it makes of a saved plan."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from treadle.artifact import container, tags
from treadle.artifact.fields import Damage
from treadle.artifact.reading import Document
from treadle.artifact.tags import REVISION
from treadle.backends.base import Driver
from treadle.backends.registry import BACKENDS
from treadle.bounded import keep
from treadle.errors import Declined, DeviceError, TierError
from treadle.recording.invocations import Invocation
from treadle.recording.recorders import recorder_now
from treadle.recording.replays import Replay, Replayable
from treadle.render.canvases import canvas_of
from treadle.render.pixels import Pixels
from treadle.runtime import deferral, foreign, queue
from treadle.runtime.executor import on_first_tier
from treadle.runtime.operands import Operands
from treadle.runtime.queue import on_host
from treadle.runtime.settings import Settings, current

if TYPE_CHECKING:
    from treadle.recording.explanations import PlanDescription
    from treadle.recording.hierarchy import PlanNode


def load(path: str | os.PathLike[str]) -> Loaded:
    """Reads the `.trdl` file that `plan.save` wrote at `path`, and returns the plan as a callable.

    The program's Python source is not needed. Nothing in the file is trusted: its code is verified, proved
    free of races again, and compiled for this machine.

    Raises `td.ArtifactError` if the file is damaged, is no saved plan or has another revision of the format,
    and `OSError` if it cannot be read.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"td.load takes the path of a saved plan, not a value of type {type(path).__name__}")
    return Loaded(os.fspath(path), *container.read(os.fspath(path)))


class Loaded:
    """A saved plan, as `td.load` returns it. Call it as you would call its program.

    It can be pickled, with the present contents of the arrays that it captured.
    """

    def __init__(self, path: str, text: bytes, contents: bytes, revision: int = REVISION) -> None:
        if revision != REVISION:
            raise container.refusal(path, "another version of Treadle pickled it", revision)
        self._path, self._text = path, text
        with queue.LOCK, deferral.recording(None):
            with self._blaming_the_file():
                self._document = Document(text, contents)
            self._chosen: dict[Settings, tuple[Replayable, Replay]] = {}
            # A later call may allow other tiers. If it does not, it raises this error itself.
            with contextlib.suppress(TierError):
                self._choose(Operands())
        self.__name__ = self._document.name
        self.__signature__ = self._document.signature.python
        self.canvases = tuple(
            canvas_of(storage) for storage in self._document.captured if isinstance(storage, Pixels)
        )
        """The plan's own copies of the canvases that the program captured, in the order of first use."""

    def __repr__(self) -> str:
        return f"<treadle program {self.__name__}, loaded from {self._path}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the plan with its captured arrays as they are now. The receiver checks it all again."""
        from treadle.artifact.writing import capture_record

        deferral.refuse("pickling a loaded plan")
        name, spans, parameters, _, *code = container.decoded(self._text)
        contents: list[Any] = []
        with queue.LOCK:
            captures = [capture_record(storage, contents) for storage in self._document.captured]
        text = container.encoded([name, spans, parameters, captures, *code])
        return Loaded, (self._path, text, b"".join(contents), REVISION)

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """Turns errors into `ArtifactError`: what was saved did compile, so the file must have changed."""
        try:
            yield
        except (Declined, DeviceError, MemoryError):
            raise
        except Damage as problem:
            raise container.refusal(self._path, problem) from None
        except Exception as error:
            cause = f"it is not a valid plan ({type(error).__name__}: {error})"
            raise container.refusal(self._path, cause) from error

    def _choose(self, operands: Operands) -> tuple[Replayable, Replay]:
        settings, forms = current(), self._document.forms
        if not settings.prefer or foreign.LIVE:
            with self._blaming_the_file():
                settings = next(iter(forms.values())).placer.place(operands, settings).take()
        if settings in self._chosen:
            return self._chosen[settings]

        def attempt(driver: Driver) -> tuple[Replayable, Replay]:
            form = forms.get(tags.ANY) or forms.get(driver.name)
            # WebGPU's form asks for no more than workgroups, so it serves every tier that has those.
            form = form or (forms.get(tags.WEBGPU) if BACKENDS[driver.name].has_workgroups else None)
            if form is None:
                raise Declined("the plan's operations or entries had no form for it when it was saved")
            with self._blaming_the_file():
                replay = form.replay_for(Operands(), driver, settings)
            for storage in replay.captured:
                if storage.pattern is None and not storage.valid:
                    # A file may use a temporary on a path that never allocates it.
                    storage.pattern = b"\0"
            return form, replay

        return keep(
            self._chosen, settings, on_first_tier(self._document.signature.subject, settings, attempt), 8
        )

    def _check_pinned(self, form: Replayable, invocation: Invocation) -> None:
        for at, saved in form.pinned:
            if (given := on_host([invocation.numbers[at]])[0]) != saved:
                raise TypeError(
                    f"{invocation.subject}, parameter `{self._document.signature.numbers[at][0]}`: the plan "
                    f"was recorded for the value {saved}, and holds for no other, but got {given}. Pass that "
                    "value, or save a plan for this one"
                )

    def _description(self) -> PlanDescription:
        from treadle.recording.explanations import PlanDescription

        with queue.LOCK:
            replay, signature = self._choose(Operands())[1], self._document.signature
        # A file keeps neither the slots' names nor which of the arguments were Scalars.
        slots = {storage: f"at byte {offset}" for storage, offset in replay.graph.slots.items()}
        arguments = zip(replay.graph.arguments, signature.array_names, strict=True)
        passed = set(replay.graph.inputs[: len(signature.numbers)])
        return PlanDescription(replay, arguments, slots, passed)

    @property
    def nodes(self) -> list[PlanNode]:
        """The plan's calls, loops and branches, as in `Plan.nodes`."""
        return self._description().nodes

    def tree(self) -> str:
        """Returns `nodes` as indented text, with one line for each node."""
        return self._description().tree()

    def explain(self) -> str:
        """Returns the text of `Plan.explain`, for the first tier that accepts the plan here.

        Raises `td.TierError` if no tier does.
        """
        return self._description().explain()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the plan on the first tier that accepts it, and returns what the program returns.

        The arguments must have the shapes and types that the plan was saved for. Raises `TypeError` for one
        that does not fit, `td.TierError` if no tier accepts the plan, and `td.CompileError` inside a program.
        """
        if outer := recorder_now():
            outer.refuse("calling a loaded plan")
        with queue.LOCK:
            invocation = self._document.signature.bind(args, kwargs)
            form, replay = self._choose(invocation)
            self._check_pinned(form, invocation)
            return form.call(replay, invocation)
