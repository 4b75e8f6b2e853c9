"""Whatever cannot be recorded faithfully is a CompileError at the author's line, which ends in `# here`."""

import types

import numpy as np
import pytest

import treadle as td
from tests.recording.test_programs import add, total_of

LOG = []
HOST = np.zeros(3, np.float32)


def unbounded(x):
    while total_of(x) < 3:  # here
        add(x, 1.0)


def reads_a_scalar(x):
    add(x, float(total_of(x)))  # here


def reads_an_array(x):
    return x.read()  # here


def hands_numpy_an_array(x):
    return np.sum(x[0] + np.asarray(x))  # here


def waits(x):
    td.wait()  # here


def destroys(x):
    x.destroy()  # here


def resizes(x):
    x.write([1.0])  # here


def writes_the_host(x):
    add(HOST, 1.0)  # here


def appends(x):
    for _ in td.loop(max_iterations=2):  # here
        LOG.append(total_of(x))


def counts_in_a_dict(x):
    seen = {"n": 0}
    if total_of(x) > 0:  # here
        seen["n"] += 1


def draws_lots(x):
    generator = np.random.default_rng(0)
    for _ in td.loop(max_iterations=2):  # here
        add(x, generator.random())


def rebinds_a_string(x):
    label = "a"
    for _ in td.loop(max_iterations=2):  # here
        label = label + "b"


def changes_a_shape(x):
    if total_of(x) > 0:  # here
        x = td.zeros(4)


def stores_a_float_in_an_integer(x):
    n = td.scalar(1)
    for _ in td.loop(max_iterations=2):  # here
        n = total_of(x)
    return n


def may_be_unbound(x):
    if total_of(x) > 0:
        y = 1
    return y  # here


def breaks_a_host_loop(x):
    for _ in range(3):
        if total_of(x) > 0:
            break  # here


def returns_early(x):
    if total_of(x) > 0:
        return 1  # here
    return 2


def raises(x):
    if total_of(x) > 0:
        raise ValueError  # here


def enumerates(x):
    for _ in enumerate(td.loop(max_iterations=2)):  # here
        add(x, 1.0)


def decide(x):
    if total_of(x) > 0:  # here
        add(x, 1.0)


def calls_a_plain_helper(x):
    decide(x)


def ranges_over_a_scalar(x):
    for i in td.loop(max_iterations=2):
        for _ in range(i):  # here
            add(x, 1.0)


def advances_a_generator(x):
    numbers = (float(k) for k in range(5))
    for _ in td.loop(max_iterations=2):  # here
        add(x, next(numbers))


def advances_a_zip(x):
    pairs = zip([1.0, 2.0], [3.0, 4.0], strict=True)
    for _ in td.loop(max_iterations=2):  # here
        add(x, next(pairs)[0])


def draws_lots_in_an_expression(x):
    generator = np.random.default_rng(0)
    return total_of(x) > 0 and generator.random() > 0.5  # here


def catches_the_refusal(x):
    try:
        return float(total_of(x))  # here
    except Exception:
        return 0.0


def keeps_a_number_in_an_object(x):
    n = 0
    for _ in td.loop(max_iterations=2):
        box = types.SimpleNamespace(n=n)
        n = n + 1
    return box.n  # here


def sizes_an_array_by_a_count(x):
    return td.zeros(len(td.append_list(td.i32, 3)))  # here


def asks_which_array(x):
    u, v = x, td.zeros(3)
    for _ in td.loop(max_iterations=2):
        u, v = v, u
    return u is not x  # here


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (asks_which_array, "`is`"),
        (sizes_an_array_by_a_count, "maximum"),
        (advances_a_generator, "host object"),
        (advances_a_zip, "host object"),
        (draws_lots_in_an_expression, "host object"),
        (catches_the_refusal, "reading a Scalar"),
        (keeps_a_number_in_an_object, "`box`"),
        (unbounded, "td.loop"),
        (reads_a_scalar, "Return the value"),
        (reads_an_array, "reading a Resident"),
        (hands_numpy_an_array, "reading a Resident"),
        (waits, "outside the program"),
        (destroys, "outside the program"),
        (resizes, "shape"),
        (writes_the_host, "as an argument"),
        (appends, "host object"),
        (counts_in_a_dict, "host object"),
        (draws_lots, "host object"),
        (rebinds_a_string, "`label`"),
        (changes_a_shape, r"shape \(4,\)"),
        (stores_a_float_in_an_integer, "astype"),
        (may_be_unbound, "`y`"),
        (breaks_a_host_loop, "td.loop"),
        (returns_early, "return after"),
        (raises, "`raise`"),
        (enumerates, "for i in td.loop"),
        (calls_a_plain_helper, "@td.program"),
        (ranges_over_a_scalar, "reading a Scalar"),
    ],
)
def test_refusals(cpu, function, words):
    with pytest.raises(td.CompileError, match=words) as caught:
        td.program(function)(x := td.zeros(3))
    assert caught.value.span.source.endswith("# here")
    assert not x.read().any()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_iterations": -1}, ValueError),
        ({"max_iterations": 2.5}, TypeError),
        ({"max_iterations": 1, "min_iterations": 2}, ValueError),
        ({"max_iterations": 1, "lowering": "fast"}, ValueError),
        ({"max_iterations": 1, "predicate": True}, TypeError),
    ],
)
def test_bad_loops(options, error):
    with pytest.raises(error):
        td.loop(**options)


def test_wrong_arguments_name_the_parameter(cpu):
    @td.program
    def program(x: td.Array[td.f32], k: td.i32):
        add(x, k)

    for args, words in [
        ((td.zeros(2, td.i32), 1), "`x`"),
        ((td.zeros(2), 1.5), "`k`"),
        ((td.zeros(2),), "'k'"),
    ]:
        with pytest.raises(TypeError, match=f"program `program`.*{words}"):
            program(*args)
    with pytest.raises(TypeError, match="read-only"):
        program(np.broadcast_to(np.float32(0), 2), 1)


def test_a_captured_scalar_is_named_as_one(cpu):
    @td.program
    def program(x, least: td.f32):
        return td.compact(x, lambda v: v > least)

    with pytest.raises(td.CompileError, match=r"(?s)captured Scalar.*args=\(least,\)"):
        program(td.zeros(3), 1.0)


def test_a_number_is_no_count(cpu):
    @td.program
    def program(n: td.Count):
        return n + 1

    with pytest.raises(TypeError, match=r"`n`.*td.Count"):
        program(3)


def test_a_barrier_on_the_cpu_tier_is_the_error_that_it_is_eagerly(cpu):
    @td.compute(workgroup_size=2)
    def waits_for_all(x: td.Array[td.f32]) -> None:
        td.barrier()
        x[td.local_id().x] = 1.0

    @td.program
    def program(x):
        waits_for_all.dispatch(1, x)

    for run, error in [(program.py_func, TypeError), (program, TypeError), (program, td.TierError)]:
        with pytest.raises(error, match="barrier"):
            run(td.zeros(2))
