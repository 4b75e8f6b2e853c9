"""Every public name is kept for ever. docs/api.md pins the modules' names and signatures, and this file the
members of their classes. A change that fails here either adds to those lists or breaks somebody's code."""

import builtins
import inspect
import re

import numpy as np
import pytest

import treadle as td
import treadle.web
from tests.processes import ROOT
from treadle import linalg, nn

pytest.importorskip("treadle.dask", exc_type=ModuleNotFoundError)

MODULES = {
    "td": td,
    "td.reference": td.reference,
    "linalg": linalg,
    "nn": nn,
    "nn.functional": nn.functional,
    "nn.optim": nn.optim,
    "treadle.dask": treadle.dask,
    "treadle.web": treadle.web,
}
SPELLING = re.compile(r"([\w.]+)(\(.*\))?")
RESOURCE = "read(); read_async(); reset(); destroy()"
SIZED = f"{RESOURCE}; clear(value=0); write(value)"
OPTIMISER = "step(closure=None); zero_grad(set_to_none=True); add_param_group(param_group)"
OPTIMISER += "; state_dict(); load_state_dict(state_dict)"
MEMBERS = {
    td.Kernel: "explain(*args, **kwargs); source(tier, /, *args, **kwargs)",
    td.Resident: "shape; dtype; ndim; size; nbytes; read(); read_async(); write(value); fill(value); "
    "reshape(*shape); ravel(); destroy()",
    td.Scalar: "shape; dtype; read(); astype(dtype)",
    td.Count: "maximum; read(); read_async()",
    td.Workspace: SIZED,
    td.Atomics: SIZED,
    td.AppendList: f"{RESOURCE}; capacity; count; overflowed",
    td.Counter: f"{RESOURCE}; count; overflowed",
    td.Runtime: "device; buffer(resident); texture(image)",
    td.Texture: "size",
    td.Canvas: "width; height; tier; clear(color=(0.0, 0.0, 0.0, 1.0)); read(); read_async(); save(path); "
    'window(width, height, tier=None, *, title="Treadle")',
    nn.Device: "tier; last_report; tensor(values, shape=None, *, dtype=None, requires_grad=False)",
    nn.Tensor: "shape; dtype; device; grad; requires_grad; data(); data_async(); item(); resident(); "
    "detach(); backward(gradient=None, retain_graph=False)",
    nn.Module: "to(device); parameters(); named_parameters(); modules(); state_dict(); eval(); "
    "load_state_dict(state_dict, strict=True); train(mode=True); zero_grad(); "
    "register_buffer(name, tensor, persistent=True); buffers(); named_buffers()",
    nn.optim.SGD: OPTIMISER,
    nn.optim.Adam: OPTIMISER,
    nn.optim.AdamW: OPTIMISER,
}


def parameters(function):
    """A signature as the reference spells it: with no annotations and no `self`."""
    signature = inspect.signature(function)
    kept = [
        each.replace(annotation=each.empty) for name, each in signature.parameters.items() if name != "self"
    ]
    text = str(inspect.Signature(kept)).replace(repr(np.float32), "f32").replace("'", '"')
    if inspect.isclass(function) and text == "(*args, **options)":
        # Such a module takes the options of its function, which follow the tensors.
        return re.sub(r"^\(input(, target)?(, )?", "(", parameters(function._function))
    return re.sub(r"<object object at \w+>", "...", text)


def documented(prefix):
    """The names that the reference's first column lists under a module, each with its signature or None."""
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    spelled = (SPELLING.fullmatch(code).groups() for code in re.findall(r"`(.*?)`", " ".join(cells)))
    return {path.rpartition(".")[2]: text for path, text in spelled if path.rpartition(".")[0] == prefix}


@pytest.mark.parametrize("prefix", MODULES)
def test_a_module_exports_just_what_the_reference_lists(prefix):
    module = MODULES[prefix]
    exported = {name for name in module.__all__ if f"{prefix}.{name}" not in MODULES}
    if hasattr(module, "__path__"):
        members = inspect.getmembers(module, lambda value: not inspect.ismodule(value))
        exported |= {name for name, _ in members if name[0] != "_"}
    assert exported == set(documented(prefix))


@pytest.mark.parametrize("prefix", MODULES)
def test_signatures_are_those_of_the_reference(prefix):
    module, listed = MODULES[prefix], documented(prefix)
    pinned = {
        name: text for name, text in listed.items() if text or inspect.isfunction(getattr(module, name))
    }
    assert {name: parameters(getattr(module, name)) for name in pinned} == pinned


@pytest.mark.parametrize("cls", MEMBERS, ids=lambda cls: cls.__name__)
def test_a_class_keeps_its_members(cls):
    for member in MEMBERS[cls].split("; "):
        name, text = SPELLING.fullmatch(member).groups()
        assert hasattr(cls, name), name
        assert text is None or parameters(getattr(cls, name)) == text, name


def test_a_star_import_leaves_the_builtins_that_kernels_use():
    names = {}
    exec("from treadle import *", names)
    assert "kernel" in names and not set(names) & set(vars(builtins))
