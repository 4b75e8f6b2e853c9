"""Each broken rule of a structured resource is refused at its line, with a remedy."""

import importlib.util
import textwrap

import pytest

import treadle as td

KERNEL = """
import treadle as td
from treadle import Array, f32, i32

def helper(thing):
    return 1

def same(thing):
    return thing{mark}

@td.kernel
def kernel(
    x: Array[i32], y: Array[f32], w: td.Workspace[i32], v: td.Workspace[td.vec4], a: td.Atomics[i32],
    items: td.AppendList[i32], c: td.Counter, n: td.Count,
):
{body}
"""

ORDINARY, UNORDERED = "for i in range(4):", "for i in td.unordered(4):"
CLAIM = "slot = w.claim(c)"


def loop(head, *lines):
    return "\n    ".join([head, *lines])


@pytest.fixture
def call(tmp_path):
    def run(body):
        path = tmp_path / "rules.py"
        mark = "" if "# here" in body else "  # here"
        path.write_text(KERNEL.format(body=textwrap.indent(body, "    "), mark=mark))
        spec = importlib.util.spec_from_file_location("rules", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        w, items = td.workspace(td.i32, 16), td.append_list(td.i32, 16)
        others = (td.workspace(td.vec4, 16), td.atomics(td.i32, 16), items, td.counter(w), items.count)
        return module.kernel.explain(td.zeros(16, td.i32), td.zeros(16), w, *others)

    return run


def refused(call, body, error, cause, remedy):
    with pytest.raises(error) as caught:
        call(body)
    assert caught.value.span.source.rstrip().endswith("# here")
    assert cause in caught.value.message
    assert remedy in caught.value.remedy


@pytest.mark.parametrize(
    "body",
    [
        "other = w  # here",
        "other = a  # here",
        "other = items  # here",
        "other = c  # here",
        "p, q = 1, w  # here",
        "pair = (w, 1)  # here",
        "helper(other := w)  # here",
        "for each in (w, v):  # here\n    pass",
        loop(ORDINARY, "other = w  # here", "other[i] = 1"),
    ],
)
def test_a_resource_has_one_name(call, body):
    refused(call, body, td.CompileError, "second name", "pass it to a helper")


def test_a_helper_cannot_return_a_resource(call):
    refused(call, "same(w)[0] = 1", td.CompileError, "cannot be returned", "Use `w` itself")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (loop(ORDINARY, "w[i] = w[i + 1]  # here"), "gathers"),
        (loop(ORDINARY, "w[i] = 1", "x[i] = w[15]  # here"), "gathers"),
        (loop(UNORDERED, "t = w[x[i]]  # here", "w[i] = t"), "gathers"),
        (loop(ORDINARY, "v[i].x = v[3 - i].y  # here"), "gathers"),
        (loop("for i in td.parallel(4, assume_independent=True):", "w[i] = w[i + 8]  # here"), "gathers"),
        (loop(ORDINARY, "w[2 * i] = 1  # here"), "only at its own index"),
        (loop(ORDINARY, "w[x[i]] += 1  # here"), "only at its own index"),
        (loop(UNORDERED, "v[x[i]].x += 1.0  # here"), "only at its own index"),
        (loop(UNORDERED, CLAIM, "w.store(slot, 1)", "x[i] = w[i]  # here"), "through slots"),
        (loop(UNORDERED, CLAIM, "w.store(slot, 1)", "w[i] = 1  # here"), "through slots"),
        (loop(UNORDERED, "w[i] = 1", CLAIM, "w.store(slot, 1)  # here"), "through slots"),
    ],
)
def test_a_workspace_has_one_role_in_a_loop(call, body, cause):
    refused(call, body, td.RaceError, cause, "two loops")


def test_a_repeating_swizzle_is_not_owned(call):
    body = loop(ORDINARY, "v[i].xx = td.vec2(1.0)  # here")
    refused(call, body, td.CompileError, "twice", "once")


@pytest.mark.parametrize("line", ["x[i] = a[i]", "a[i] = 1", "a[i] += 1", "for each in a: x[i] = each"])
def test_atomics_cannot_be_indexed(call, line):
    refused(call, loop(ORDINARY, f"{line}  # here"), td.CompileError, "cannot be indexed", "a.load(index)")


@pytest.mark.parametrize(
    "lines",
    [
        ("a.add(0, 1)", "a.min(1, i)  # here"),
        ("a.or_(0, 1)", "a.and_(1, i)  # here"),
        ("a.max(0, 1)", "x[i] = a.load(1)  # here"),
        ("x[i] = a.load(1)  # here", "a.sub(0, 1)"),
    ],
)
def test_an_ordinary_loop_keeps_to_one_family(call, lines):
    refused(call, loop(ORDINARY, *lines), td.RaceError, "uses both", "td.unordered")
    assert "unordered" in call(loop(UNORDERED, *lines))


@pytest.mark.parametrize("head", [ORDINARY, "for i in td.parallel(4):"])
@pytest.mark.parametrize(
    "line",
    [
        "x[i] = a.fetch_add(0, 1)",
        "x[i] = a.fetch_min(0, 1)",
        "x[i] = a.fetch_max(0, 1)",
        "a.store(i, 1)",
        "x[i] = a.exchange(0, 1)",
        "x[i] = a.compare_exchange(0, 1, 2)",
        CLAIM,
        "items.append(i)",
        "for j in td.unordered(2): items.append(j)",
    ],
)
def test_what_shows_the_order_needs_unordered(call, head, line):
    refused(
        call, loop(head, f"{line}  # here"), td.RaceError, "only in td.unordered", "for i in td.unordered"
    )


@pytest.mark.parametrize(
    ("body", "cause", "remedy"),
    [
        (loop(ORDINARY, "x[0] = w[i]  # here"), "same element", "reduction"),
        (loop(ORDINARY, "a.add(0, 1)", "y[x[i]] += 1.0  # here"), "same element", "td.unordered"),
        (loop(ORDINARY, "if w[i]:", "    break  # here"), "end early", "every iteration"),
        (loop("for i in range(items.count):", "x[0] = i  # here"), "same element", "reduction"),
        ("while x[0] < 3:  # here\n    a.add(0, 1)", "`while`", "`for`"),
    ],
)
def test_a_loop_with_a_resource_never_runs_in_order(call, body, cause, remedy):
    refused(call, body, td.RaceError, cause, remedy)


@pytest.mark.parametrize("line", ["w.clear(0)", "a.clear(1)", "items.reset()", "c.reset()", "a.reset()"])
def test_clear_and_reset_stay_out_of_loops(call, line):
    refused(
        call, loop(UNORDERED, f"{line}  # here"), td.RaceError, "cannot stand in a loop", "before the loop"
    )


@pytest.mark.parametrize("read", ["items[0]", "items.count", "len(items)", "n", "int(items.overflowed)"])
def test_a_list_is_not_read_while_it_is_appended_to(call, read):
    body = loop(UNORDERED, "items.append(i)", f"x[i] = {read}  # here")
    refused(call, body, td.RaceError, "appends to `items`", "two loops")


def test_a_count_is_not_read_while_slots_are_claimed(call):
    body = loop(UNORDERED, CLAIM, "w.store(slot, c.count)  # here")
    refused(call, body, td.RaceError, "claims slots with `c`", "before the loop")


@pytest.mark.parametrize(
    ("lines", "cause", "remedy"),
    [
        (["x[i] = slot + 1  # here"], "no arithmetic", "slot.valid"),
        (["x[slot] = 1  # here"], "not a value", "slot.valid"),
        (["if slot:  # here", "    pass"], "not a value", "slot.valid"),
        (["if w.claim(c):  # here", "    pass"], "neither true nor false", "Test one number"),
        (["x[i] = slot.index  # here"], "only `valid`", "slot.valid"),
        (["other = slot  # here"], "second name", "slot.valid"),
        (["p = q = w.claim(c)  # here"], "second name", "slot.valid"),
        (["pair = (w.claim(c), 1)  # here"], "tuple", "slot.valid"),
        (["slot = 3  # here"], "reassigned", "name of its own"),
        ([f"{CLAIM}  # here"], "reassigned", "name of its own"),
        (["w.store(slot, 1)", "w.store(slot, 2)  # here"], "second time", "new slot"),
        (["if x[i]:", "    w.store(slot, 1)", "w.store(slot, 2)  # here"], "second time", "new slot"),
        (["for j in range(x[i]):", "    w.store(slot, j)  # here"], "in a loop", "new slot"),
        (["for j in (1, 2):", "    w.store(slot, j)  # here"], "second time", "new slot"),
        (["f = lambda: slot.valid  # here"], "captured", "slot.valid"),
        (["def f():", "    w.store(slot, 1)  # here", "f()"], "captured", "slot.valid"),
        (["helper(slot)  # here"], "passed to a helper", "slot.valid"),
        (["def f():", "    s = w.claim(c)", "    return s  # here", "f()"], "returned", "s.valid"),
        (["def f():", "    return w.claim(c)  # here", "f()"], "returned", "slot.valid"),
        (["v.store(slot, td.vec4(0.0))  # here"], "claimed from `w`", "Store it in `w`"),
        (["w.store(i, 1)  # here"], "takes a slot", "w.claim(counter)"),
        (["other = w.claim(a)  # here"], "takes a counter", "td.counter(target=w)"),
    ],
)
def test_a_slot_is_only_a_right_to_store_once(call, lines, cause, remedy):
    refused(call, loop(UNORDERED, CLAIM, *lines), td.CompileError, cause, remedy)


@pytest.mark.parametrize(
    ("body", "cause", "remedy"),
    [
        ("items[0] = 1  # here", "cannot be assigned", "items.append(value)"),
        ("items.append(1.5)  # here", "needs a cast", "td.i32(...)"),
        ("items.pop()  # here", "has no `pop`", "append()"),
        ("x[0] = a.add(0, 1)  # here", "cannot hold None", "i32"),
        ("a.add(0)  # here", "missing", "arguments"),
        ("if items:  # here\n    pass", "neither true nor false", "len(...)"),
        ("x[0] = c[0]  # here", "no elements", "workspace"),
        ("x[0] = len(c)  # here", "no length", ".count"),
        ("x[0] = w + 1  # here", "the workspace `w`", "numbers"),
    ],
)
def test_other_misuse(call, body, cause, remedy):
    refused(call, body, td.CompileError, cause, remedy)


@pytest.mark.parametrize(
    "body",
    [
        loop(ORDINARY, "k = i", "w[k] += w[td.u32(i)]", "v[i].wx = v[i].yy"),
        loop(ORDINARY, "for j in range(3):", "    w[i] += x[j]"),
        loop("for i, value in enumerate(w):", "w[i] = value + 1"),
        loop(ORDINARY, "a.add(i, w[x[i]])", "a.sub(0, items[i])"),
        "k = items.count\n" + loop(UNORDERED, "items.append(k)"),
        loop(UNORDERED, CLAIM, "if x[i]:", "    w.store(slot, 1)", "    continue", "w.store(slot, 2)"),
        loop(UNORDERED, "for j in range(x[i]):", f"    {CLAIM}", "    w.store(slot, j)"),
        "if x[0]:\n    w.clear(3)\n    items.reset()\n" + loop(ORDINARY, "w[i] += 1"),
    ],
)
def test_what_keeps_the_rules_is_parallel(call, body):
    text = call(body)
    assert "parallel over" in text and "sequential" not in text


def test_annotations_are_checked():
    def bare(w: td.Workspace): ...
    def wide(w: td.AppendList[td.f64]): ...
    def real(w: td.Atomics[td.f32]): ...

    for function, text in (
        (bare, "needs one element type"),
        (wide, "use i32, u32, f32"),
        (real, "i32 or u32"),
    ):
        with pytest.raises(td.CompileError, match=text):
            td.kernel(function).explain()


def test_a_captured_resource_is_refused():
    items, w = td.append_list(td.i32, 4), td.workspace(td.i32, 4)
    cursor, count = td.counter(w), items.count

    def appends():
        items.append(1)

    def resets():
        cursor.reset()

    def reads() -> int:
        return count + 1

    for function, annotation in ((appends, "AppendList"), (resets, "Counter"), (reads, "Count")):
        with pytest.raises(td.CompileError, match=rf"(?s)captured.*argument.*td\.{annotation}"):
            td.kernel(function)()
