"""`Plan`: a recorded program, for people and tools to look into."""

from __future__ import annotations

import os

from treadle.recording.arenas import Arena, reserve
from treadle.recording.explanations import PlanDescription
from treadle.recording.hierarchy import PlanNode, Predicate
from treadle.recording.portable import PlannedCall

__all__ = ["Plan", "PlanNode", "Predicate", "planned_call"]


class Plan:
    """A program that has been recorded and compiled for some arguments, as `program.plan(*args)` returns it.

    A plan is for looking at, saving with `save`, and building into a page with `treadle.web.build`. To run
    it, call the program. It cannot be pickled, but what `td.load` makes of its file can.
    """

    def __init__(self, call: PlannedCall) -> None:
        self._call, self._description = call, PlanDescription.of(call.recording, call.replay)
        self.name = call.recording.graph.name
        """The name of the program's function."""
        self.tier = call.replay.driver.name
        """The name of the tier that runs the plan, such as `"cpu"`."""

    @property
    def nodes(self) -> list[PlanNode]:
        """The program's calls, loops, branches and inner programs, in order, each with its children."""
        return self._description.nodes

    def __repr__(self) -> str:
        return f"Plan({self.name!r}, tier={self.tier!r})"

    def __reduce__(self) -> str:
        raise TypeError(
            f"the plan of `{self.name}` is compiled for this process and cannot be pickled; pickle the "
            "program, or save() the plan and pickle what td.load gives"
        )

    @property
    def arena(self) -> Arena:
        """The program's arena, whose `byte_length` includes the Scalars that the compiler put there."""
        reserve(self._call.recording.arena, self._description.arena_bytes)
        return self._call.recording.arena

    @property
    def max_dispatches(self) -> int:
        """The most dispatches that one call of the program takes on WebGPU, whichever tier runs it here."""
        return self._description.max_dispatches

    def tree(self) -> str:
        """Returns `nodes` as indented text, with one line for each node."""
        return self._description.tree()

    def explain(self) -> str:
        """Returns a text that says what the compiler made of the program. Its wording may change.

        It lists what each call and draw reads and writes, the role of each array and resource, the subpasses
        of each operation, which calls are fused and why others are not, the memory that the plan uses, and
        how its loops and draws are launched.
        """
        return self._description.explain()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan to a `.trdl` file at `path`, which `td.load` can run on any tier.

        The file includes the present contents of the arrays that the program captured. An existing file is
        replaced in one step. Raises `td.ArtifactError` if the plan cannot be saved, as when an argument is an
        object of an arbitrary class, and `OSError` if the file cannot be written.
        """
        from treadle.artifact.writing import save

        save(self._call, os.fspath(path))


def planned_call(plan: Plan) -> PlannedCall:
    return plan._call
