"""Writes the files of a page."""

from __future__ import annotations

import json
import os
from importlib import resources
from pathlib import Path

from treadle.backends.webgpu.portable import BrowserDriver
from treadle.programs.plans import Plan, planned_call
from treadle.runtime import deferral, queue
from treadle.web.forms import Forms
from treadle.web.memories import Memories
from treadle.web.scripts import Script

_REVISION = 4
"""The revision of `plan.json`. `treadle.js` accepts only its own."""
FILES = ("index.html", "treadle.js", "plan.json", "plan.bin")
_MODULE_PARTS = ("plans.js", "forms.js", "failures.js", "machines.js")
"""They share one scope, so that a site has a single module to copy."""


def build(plan: Plan, directory: str | os.PathLike[str]) -> Path:
    """Writes a web page that runs `plan` on a browser's WebGPU, and returns the path of its `index.html`.

    `directory` is made if it does not exist, and gets `index.html`, `treadle.js`, `plan.json` and `plan.bin`.
    The page starts from what the plan's arguments hold now. Building needs no GPU.

    If some part of the plan cannot run on core WebGPU, a `td.TierError` names it and nothing is written.
    Raises `TypeError` if `plan` is no `Plan`, and `OSError` if the files cannot be written.
    """
    if not isinstance(plan, Plan):
        raise TypeError(
            f"expected a plan, such as program.plan(*args) gives, but got a {type(plan).__name__}"
        )
    deferral.refuse("building a page")
    with queue.LOCK:
        portable = planned_call(plan).on(BrowserDriver())
        memories = Memories(portable)
        forms = Forms(portable, memories)
        inputs, numbers = forms.inputs(), forms.numbers()
        script = Script(portable.replay, portable.invocation.subject, memories)
        described = {
            "revision": _REVISION,
            "name": plan.name,
            "inputs": inputs,
            "numbers": numbers,
            "result": forms.result(script.results),
            "commands": script.commands,
            "shaders": list(script.shaders),
            "errors": script.errors,
            "memories": memories.described,
            "bytes": len(memories.contents),
        }
    player = resources.files(__package__) / "player"
    contents = (
        (player / "index.html").read_bytes(),
        b"\n".join((player / part).read_bytes() for part in _MODULE_PARTS),
        json.dumps(described, allow_nan=False).encode(),
        bytes(memories.contents),
    )
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, data in zip(FILES, contents, strict=True):
        Path(directory, name).write_bytes(data)
    return Path(directory, "index.html")
