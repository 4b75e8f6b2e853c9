"""Writes the reference, `docs/api*.md`, from the docstrings. Run it after changing a public one.

A new public name needs a place in `PAGES`. A class's members follow it by themselves.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

from tools.docstrings import docstring, members, parameters, resolve  # noqa: E402


class Topic(NamedTuple):
    title: str
    prefix: str
    names: str
    """Names that are joined by `+` share an entry. A class with `()` after it has a public constructor."""
    introduction: str

    def entries(self) -> list[list[str]]:
        families = (each.replace("()", "").split("+") for each in self.names.split())
        return [[f"{self.prefix}.{x}" for x in family] for family in families]


def _each(pattern: str, parts: str) -> str:
    return "+".join(pattern.format(part) for part in parts.split())


CORE = [
    Topic(
        "Kernels and types",
        "td",
        "jit kernel Kernel parallel+grid unordered prange Array Array2D+Array3D+Array4D Fixed local "
        "f32+f64 i32+u32+i64+u64+u8 "
        f"{_each('{}()', 'vec2 vec3 vec4 ivec2 ivec3 ivec4 uvec2 uvec3 uvec4 dvec2 dvec3 dvec4')} "
        f"{_each('{}()', 'mat2 mat3 mat4 dmat2 dmat3 dmat4')} struct",
        "Guides: [NumPy code](jit.md), [the kernel language](language.md), and "
        "[which decorator to use](choosing.md).",
    ),
    Topic(
        "Functions for kernels",
        "td",
        "sqrt fma clamp mix fract smoothstep dot cross length normalize eye outer det inverse diag solve "
        "eigh svd polar bitcast popcount random random_u32 random_normal",
        "These work in compiled code and in plain Python. Guides: [functions](language.md#functions), which "
        "also lists those of `math` and NumPy, and [small matrices](simulation.md#small-matrices).",
    ),
    Topic(
        "Residents and Scalars",
        "td",
        "resident zeros zeros_like full arange copy Resident scalar Scalar minimum maximum where share wait",
        "Guide: [the runtime](runtime.md#residents).",
    ),
    Topic(
        "Settings and reports",
        "td",
        "configure using adapters Adapter trace Report Group memory Memory __version__",
        "Guide: [settings](runtime.md#settings) and [reports](runtime.md#reports).",
    ),
    Topic(
        "Operations",
        "td",
        "sum min max argmin argmax reduce inclusive_scan exclusive_scan histogram compact sort_by argsort "
        "group_by take scatter_add",
        "Given NumPy arrays, an operation gives NumPy values. Given anything resident, it gives resident "
        "results and does not wait. Guide: [operations](operations.md).",
    ),
    Topic(
        "Resources and counts",
        "td",
        "workspace Workspace atomics Atomics append_list AppendList counter Counter Count CountedArray",
        "Guide: [structured compute](structured.md).",
    ),
    Topic(
        "Fusion and programs",
        "td",
        "fuse FuseScope program Program loop is_recording Plan PlanNode Predicate load LoadedPlan arena "
        "Arena ArenaSlot",
        "Guides: [fusion and programs](programs.md), and [saved plans](cli.md#saving-and-loading).",
    ),
    Topic(
        "Gradients",
        "td",
        "grad value_and_grad vjp Gradient Pullback stop_gradient custom_gradient check_grad",
        "Guide: [gradients](gradients.md).",
    ),
    Topic(
        "Drawing",
        "td",
        "Canvas() Window fragment FragmentFunction vertex VertexFunction draw Mesh() quad",
        "Guide: [drawing](drawing.md).",
    ),
    Topic(
        "Entries",
        "td",
        "compute Entry global_id local_id group_id num_groups shared shared_bytes barrier atomic_add "
        f"{_each('atomic_{}', 'sub min max and or xor')} atomic_exchange atomic_compare_exchange "
        "atomic_load+atomic_store subgroup_size subgroup_id subgroup_lane "
        f"{_each('subgroup_{}', 'add min max and or xor')} subgroup_inclusive_add+subgroup_exclusive_add "
        f"{_each('subgroup_{}', 'ballot any all')} "
        f"{_each('subgroup_{}', 'broadcast shuffle shuffle_xor shuffle_up shuffle_down')} Runtime() Texture",
        "The functions from `td.global_id` on work only inside an entry. Guide: [entries](entries.md).",
    ),
    Topic(
        "Errors",
        "td",
        "CompileError RaceError SequentialWarning RecordingWarning TierError DeviceError ArtifactError",
        "Guide: [errors and warnings](errors.md).",
    ),
]
TENSORS = [
    Topic(
        "Devices and tensors",
        "nn",
        "Device() Tensor zeros ones randn cat stack where split+chunk+gather+index_add+cumsum+tril+norm "
        "no_grad() manual_seed op save load",
        "Guide: [tensors](tensors.md). In a method's description, `x` is the tensor itself.",
    ),
    Topic(
        "Modules",
        "nn",
        "Module() Parameter() Sequential() ModuleList()",
        "Guide: [modules and optimisers](tensors.md#modules-and-optimisers).",
    ),
    Topic(
        "Layers",
        "nn",
        "Linear() Conv2d() Embedding() LayerNorm() BatchNorm2d() Dropout() Flatten() "
        "ReLU()+GELU()+SiLU()+Sigmoid()+Tanh() Softmax()+LogSoftmax() MaxPool2d()+AvgPool2d() "
        "CrossEntropyLoss() MSELoss()",
        "Call a layer with its input. Its parameters start from the same distributions as in PyTorch.",
    ),
    Topic(
        "`treadle.nn.functional`",
        "nn.functional",
        "relu gelu silu sigmoid tanh softmax log_softmax layer_norm linear embedding pad conv2d max_pool2d "
        "avg_pool2d dropout cross_entropy mse_loss",
        "Guide: [operations on tensors](tensors.md#operations).",
    ),
    Topic(
        "`treadle.nn.optim`",
        "nn.optim",
        "SGD() Adam() AdamW()",
        "Guide: [modules and optimisers](tensors.md#modules-and-optimisers).",
    ),
]
LIBRARIES = [
    Topic(
        "`treadle.linalg`",
        "linalg",
        "csr Matrix spmv cg bicgstab Solution",
        "Write `from treadle import linalg`. Guide: [sparse matrices and solvers](solvers.md).",
    ),
    Topic(
        "`treadle.spatial`",
        "spatial",
        "grid Grid",
        "Write `from treadle import spatial`. Guide: [neighbours](simulation.md#neighbours).",
    ),
    Topic(
        "`treadle.torch`",
        "treadle.torch",
        "function",
        "Write `import treadle.torch`, which needs PyTorch. Guide: [gradients](gradients.md#with-tensors).",
    ),
    Topic(
        "`treadle.dask`",
        "treadle.dask",
        "sum reduce histogram",
        "Write `import treadle.dask`, which needs the `dask` extra. Guide: [Dask](dask.md).",
    ),
    Topic("`treadle.web`", "treadle.web", "build", "Write `import treadle.web`. Guide: [web pages](web.md)."),
    Topic(
        "`treadle.reference`",
        "td.reference",
        "sum min max argmin argmax reduce inclusive_scan exclusive_scan histogram compact sort_by argsort "
        "group_by take scatter_add",
        "`td.reference` has the operations as short sequential Python, on host arrays. Every tier is tested "
        "against it. Guide: [operations](operations.md#the-order-of-float-sums).",
    ),
]
PAGES = {
    "api.md": (
        "# API reference\n\n"
        "This page has every public name of `treadle` itself, with its signature and its docstring. "
        "[Tensors](api-tensors.md) has `treadle.nn`, and [libraries](api-libraries.md) has the other "
        "modules. The [glossary](glossary.md) explains the terms.\n\n"
        "Write `import treadle as td`. `from treadle import *` leaves out `td.min`, `td.max` and `td.sum`, "
        "since kernels use Python's own.\n\n"
        "Anything that these three pages do not show is private and may change. So is the constructor of a "
        "class that is shown with no signature. A default of `...` marks a setting that stays as it is when "
        "it is left out.",
        CORE,
    ),
    "api-tensors.md": (
        "# API reference: tensors\n\n"
        "This page has every public name of `treadle.nn`. Write `from treadle import nn`. "
        "The [main reference](api.md) has `treadle` itself.",
        TENSORS,
    ),
    "api-libraries.md": (
        "# API reference: libraries\n\n"
        "This page has the modules for solvers, neighbours, PyTorch, Dask and web pages, and the definitions "
        "of the operations. The [main reference](api.md) has `treadle` itself.",
        LIBRARIES,
    ),
}
NOTICE = "<!-- tools/reference_pages.py writes this page from the docstrings. Change those, and run it. -->"

TOPICS = [topic for _, topics in PAGES.values() for topic in topics]
PLACED = [path for topic in TOPICS for family in topic.entries() for path in family]
CONSTRUCTED = {f"{topic.prefix}.{name}" for topic in TOPICS for name in re.findall(r"(\w+)\(\)", topic.names)}
CLASSES = {
    value: path
    for path in PLACED
    if inspect.isclass(value := resolve(path)) and value.__module__.startswith("treadle.")
}


def base_of(path: str) -> str | None:
    """Names the nearest public class that a class derives from, or else Python's own error or warning."""
    for base in resolve(path).__mro__[1:]:
        if base in CLASSES or (issubclass(base, Exception) and hasattr(builtins, base.__name__)):
            return CLASSES.get(base, base.__name__)
    return None


def own_members(path: str) -> list[str]:
    """Lists the paths of a class's members, except for those that its public base describes."""
    if path not in CLASSES.values():
        return []
    base = base_of(path)
    inherited = members(resolve(base)) if base in CLASSES.values() else {}
    return [
        f"{path}.{name}"
        for name, owner in members(resolve(path)).items()
        if name not in inherited or (inherited[name] is not owner and docstring(f"{path}.{name}"))
    ]


def spelling(path: str) -> str:
    """Gives the path of a function, a method or a public constructor with its parameters."""
    if path in CONSTRUCTED or inspect.isfunction(resolve(path)):
        return path + parameters(resolve(path), is_method=path not in PLACED)
    return path


def _label(path: str) -> str:
    return path if path in PLACED else ".".join(path.split(".")[-2:])


def _heading(family: list[str]) -> str:
    # The word also keeps the anchor of `td.Kernel` apart from that of `td.kernel`.
    is_class = family[0] in CLASSES.values() and len(family) == 1
    return "class " * is_class + ", ".join(f"`{_label(path)}`" for path in family)


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def _member_entries(path: str) -> list[list[str]]:
    """Members share an entry if they share a docstring, or if their anchors would be the same."""
    by_anchor: dict[str, list[str]] = {}
    for member in own_members(path):
        by_anchor.setdefault(member.lower(), []).append(member)
    runs = itertools.groupby(by_anchor.values(), lambda family: docstring(family[0]) or family)
    return [[member for family in run for member in family] for _, run in runs]


@functools.cache
def _links() -> dict[str, tuple[str, str]]:
    """Gives the page and the anchor for each name, as a docstring would spell it."""
    return {
        _label(path): (page, anchor(_heading(entry)))
        for page, (_, topics) in PAGES.items()
        for topic in topics
        for family in topic.entries()
        for entry in (family, *_member_entries(family[0]))
        for path in entry
    }


def _link(text: str, label: str, page: str) -> str:
    target, place = _links()[label]
    return f"[{text}]({target * (target != page)}#{place})"


def _markdown(text: str, page: str, seen: set[str]) -> str:
    """Puts each paragraph or item on one line, fences indented code, and links names that are not `seen`."""

    def linked(match: re.Match[str]) -> str:
        label = match[1].removeprefix("@").removesuffix("()")
        label = f"td.{label}" if f"td.{label}" in CLASSES.values() and label[0].isupper() else label
        if label in seen or label not in _links():
            return match[0]
        seen.add(label)
        return _link(match[0], label, page)

    blocks = []
    for is_code, run in itertools.groupby(text.split("\n\n"), lambda block: block.startswith("    ")):
        joined = "\n\n".join(run)
        if is_code:
            blocks.append(f"```py\n{textwrap.dedent(joined)}\n```")
        else:
            blocks.append(re.sub(r"`([^`]+)`", linked, re.sub(r"(?<!\n)\n(?!\n|- ) *", " ", joined)))
    return "\n\n".join(blocks)


def _signature(path: str) -> str:
    text = _label(path) + spelling(path).removeprefix(path)
    return textwrap.fill(text, 88, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def _entry(family: list[str], level: int, page: str) -> Iterator[str]:
    yield f"{'#' * level} {_heading(family)}"
    if signatures := [_signature(path) for path in family if spelling(path) != path]:
        yield "\n".join(["```py", *signatures, "```"])
    texts, seen = list(map(docstring, family)), set(map(_label, family))
    if len(set(texts)) == 1:
        yield _markdown(texts[0], page, seen)
    else:
        summaries, _, details = zip(*(text.partition("\n\n") for text in texts), strict=True)
        items = (f"- `{_label(path)}`: {summary}" for path, summary in zip(family, summaries, strict=True))
        yield _markdown("\n\n".join(["\n".join(items), *filter(None, dict.fromkeys(details))]), page, seen)
    if family[0] in CLASSES.values() and (base := base_of(family[0])):
        subject = "It is a subclass" if len(family) == 1 else "They are subclasses"
        yield _markdown(f"{subject} of `{base}`.", page, set())


def _index(topics: list[Topic], page: str) -> str:
    rows = ["| Topic | Names |", "|---|---|"]
    for topic in topics:
        links = []
        for first, *others in topic.entries():
            shown = [f"`{path.removeprefix(f'{topic.prefix}.')}`" for path in (first, *others)]
            links.append(_link(f"{shown[0]} …" if len(shown) > 3 else ", ".join(shown), first, page))
        rows.append(f"| [{topic.title}](#{anchor(topic.title)}) | {', '.join(links)} |")
    return "\n".join(rows)


def page(name: str) -> str:
    head, topics = PAGES[name]
    blocks = [head, NOTICE, _index(topics, name)]
    for topic in topics:
        blocks += [f"## {topic.title}", topic.introduction]
        for family in topic.entries():
            blocks += _entry(family, 3, name)
            for entry in (each for path in family for each in _member_entries(path)):
                blocks += _entry(entry, 4, name)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (ROOT / "docs" / name).write_text(page(name), encoding="utf-8", newline="\n")
