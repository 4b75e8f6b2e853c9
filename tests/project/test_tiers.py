"""A tier is known only to its own folder and to the registry, so that a new one needs no other change."""

import ast
from pathlib import Path

import treadle as td
from tests.processes import run_with_samples
from treadle.backends.base import Backend
from treadle.backends.cpu.driver import HostDriver
from treadle.backends.registry import TIERS

SOURCE = Path(td.__file__).parent
USES_WEBGPU = (
    "artifact/",
    "cli/commands.py",
    "programs/",
    "recording/portable.py",
    "runtime/devices.py",
    "web/",
)
"""Saved plans, pages and `td.Runtime` are WebGPU's by contract."""


def nodes_outside(tier):
    for path in SOURCE.rglob("*.py"):
        name = path.relative_to(SOURCE).as_posix()
        if not name.startswith((f"backends/{tier}/", "backends/registry.py")):
            yield from ((name, node) for node in ast.walk(ast.parse(path.read_bytes())))


def test_no_tier_is_named_or_imported_outside_its_folder():
    found = set()
    for tier in TIERS:
        for name, node in nodes_outside(tier):
            # `nn.Device` takes a tier's name from its user, and is built on the public names alone.
            is_named = isinstance(node, ast.Constant) and node.value == tier and not name.startswith("nn/")
            is_imported = isinstance(node, ast.ImportFrom) and f"backends.{tier}" in node.module
            if is_named or (is_imported and not (tier == "webgpu" and name.startswith(USES_WEBGPU))):
                found.add(f"{name}:{node.lineno} knows {tier}")
    assert not found


class ExtraDriver(HostDriver):
    name = description = "extra"


class ExtraBackend(Backend):
    name = "extra"

    def open(self):
        return ExtraDriver()

    def source(self, function, known, driver, limits):
        return f"the code of {function.name}"


def test_a_tier_needs_only_to_be_registered(tmp_path):
    script = """
        from tests.project.test_tiers import ExtraBackend
        from treadle.backends.registry import BACKENDS, TIERS

        BACKENDS["extra"] = ExtraBackend()
        TIERS.append("extra")
        with td.using(prefer=["extra"]), td.trace() as report:
            shift(x := td.zeros(3), 2.0)
        print(report.tier, x.read(), shift.source("extra"), end=" ")
        print("extra: yes" in shift.explain(), td.adapters()[-1])
    """
    assert (
        run_with_samples(tmp_path, script).stdout == "extra [2. 2. 2.] the code of shift True extra: extra\n"
    )


def test_without_a_gpus_device_files_no_graphics_library_is_loaded(tmp_path):
    script = """
        from treadle.backends import base

        base._may_have_gpu = lambda: False
        shift(x := td.zeros(3), 2.0)
        print(td.sum(x).read(), {"wgpu", "moderngl"} & set(sys.modules))
    """
    assert run_with_samples(tmp_path, script).stdout == "6.0 set()\n"
