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
    "runtime/texture_copies.py",
    "web/",
)
"""Saved plans, pages and `td.Runtime` are WebGPU's by contract."""


def tier_known_by(node, file):
    if isinstance(node, ast.ImportFrom):
        tier = node.module.removeprefix("treadle.backends.").partition(".")[0]
        return None if tier == "webgpu" and file.startswith(USES_WEBGPU) else tier
    return node.value if isinstance(node, ast.Constant) else None


def test_no_tier_is_named_or_imported_outside_its_folder():
    found = []
    for path in SOURCE.rglob("*.py"):
        file = path.relative_to(SOURCE).as_posix()
        for node in ast.walk(ast.parse(path.read_bytes())):
            tier = tier_known_by(node, file)
            if tier in TIERS and not file.startswith((f"backends/{tier}/", "backends/registry.py")):
                found.append(f"{file}:{node.lineno} knows {tier}")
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
