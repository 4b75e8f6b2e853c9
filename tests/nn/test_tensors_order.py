"""Deferred work takes its turn: among writes to a tensor's storage, around `nn.op`, and across programs."""

import collections
import contextlib
import dataclasses
import gc
import threading

import numpy as np
import pytest

import treadle as td
from tests.tensor_cases import spread
from treadle import Array, f32, nn
from treadle.nn import functional as F


@td.kernel
def add_one(x: Array[f32]) -> None:
    for i in range(len(x)):
        x[i] += 1.0


@td.kernel
def multiply(a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = a[i] * b[i]


def product(a, b):
    multiply(a, b, out := td.zeros_like(a))
    return out


@td.program
def add_one_recorded(x):
    add_one(x)


def add_one_fused(x):
    with td.fuse():
        add_one(x)


WRITES = {
    "kernel": add_one,
    "view": lambda r: add_one(r.reshape(1, -1).ravel()),
    "fill": lambda r: r.fill(float(r.read()[0]) + 1),
    "write": lambda r: r.write(r.read() + 1),
    "operation": lambda r: td.scatter_add(r, td.arange(2), td.full(2, 1.0)),
    "program": add_one_recorded,
    "fuse": add_one_fused,
}
"""Each adds 1 to a Resident of two equal elements."""


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_lent_first", [False, True])
def test_a_write_to_a_tensors_storage_takes_its_turn(tier, write, is_lent_first):
    x = nn.Device(tier).tensor([1.0, 1.0], requires_grad=True)
    early, view = x.resident() if is_lent_first else None, x[1:]
    results = []
    for _ in range(3):
        results.append(x * x)
        WRITES[write](early if is_lent_first else x.resident())
    assert [each.tolist() for each in results] == [[1, 1], [4, 4], [9, 9]]
    assert (x.tolist(), view.tolist()) == ([4, 4], [4])
    sum(results).sum().backward()
    assert x.grad.tolist() == [2 + 4 + 6] * 2


def test_a_write_through_a_runtimes_buffer_takes_its_turn(webgpu):
    runtime = td.Runtime()
    with td.using(runtime=runtime):
        x = nn.Device("webgpu").tensor([1.0, 2.0])
        lent, results = x.resident(), []
        for k in (3, 4):
            results.append(2 * x)
            runtime.device.queue.write_buffer(runtime.buffer(lent), 0, np.float32([k, k]))
        assert [each.tolist() for each in (*results, x)] == [[2, 4], [6, 6], [4, 4]]


def test_a_gradient_rule_keeps_its_own_result(tier):
    for change in (lambda y: y.resident().fill(5.0), lambda y: y.detach().fill_(5.0)):
        x = nn.Device(tier).tensor([0.0], requires_grad=True)
        change(y := x.exp())
        y.backward()
        assert (y.item(), x.grad.item()) == (5, 1)


def test_a_kernel_may_change_a_gradient(tier):
    w = nn.Device(tier).tensor([0.0], requires_grad=True)
    (2 * w).backward()
    before, lent = w.grad * 1, w.grad.resident()
    add_one(lent)
    (4 * w).backward()
    nn.optim.SGD([w], lr=1).step()
    assert (before.item(), lent.read()[0], w.item()) == (2, 7, -7)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1], lambda x: x[:, ::-2]])
def test_a_write_to_the_resident_of_a_view_reaches_the_tensor(tier, view):
    expected = spread(2, 3)
    x = nn.Device(tier).tensor(expected)
    before, lent = x * 1, view(x).resident().ravel()
    for change in (lambda: add_one(lent), lambda: x.mul_(2), lambda: add_one(lent)):
        change()
    np.testing.assert_array_equal(before, expected)
    view(expected)[...] += 1
    expected *= 2
    view(expected)[...] += 1
    np.testing.assert_array_equal(x + 0, expected)
    np.testing.assert_array_equal(lent, view(expected).ravel())


def test_a_result_with_a_layout_of_its_own_may_be_written(cpu):
    device = nn.Device()
    y = F.conv2d(device.tensor(np.ones((2, 1, 2, 2))), device.tensor(np.ones((3, 1, 1, 1))))
    before = y.sum()
    add_one(y.resident().ravel())
    assert (before.item(), y.sum().item()) == (24, 48)


def test_reading_slices_as_residents_leaves_memory_flat(cpu):
    x = nn.Device().tensor(np.ones((40, 100)))
    gc.collect()
    before = td.memory().bytes
    assert sum(float(td.sum(x[k].resident())) for k in range(40)) == 4000
    assert td.memory().bytes <= before + 2 * 400


def test_a_program_that_writes_a_tensor_takes_its_turn(compute_tier):
    device = nn.Device(compute_tier)
    captured = device.tensor([1.0])

    @td.program
    def advance(x, lent):
        results = 2 * x, 2 * captured
        add_one(lent)
        add_one(captured.resident())
        return results

    @td.program
    def double(x):
        x.mul_(2)

    x, w = device.tensor([1.0]), device.tensor([1.0], requires_grad=True)
    advance(x, td.zeros(1))
    results = [(w * x, 3 * captured, *advance(x, x.resident())) for _ in range(2)]
    assert [[each.item() for each in row] for row in results] == [[1, 6, 2, 4], [2, 9, 4, 6]]
    fresh = device.tensor([5.0])
    pending = w * fresh
    double(fresh)
    pending.backward()
    assert (pending.item(), w.grad.item(), fresh.item()) == (5, 5, 10)


def test_a_graph_keeps_the_weights_from_before_a_replay(cpu):
    w = nn.Device().tensor([3.0], requires_grad=True)

    @td.program
    def halve():
        with nn.no_grad():
            w.mul_(0.5)

    halve()
    loss = w * w
    halve()
    loss.backward()
    assert (w.item(), w.grad.item()) == (0.75, 3)


def test_a_seed_takes_its_turn(cpu):
    x, masks = nn.Device().tensor(np.ones(64)), []
    for _ in range(2):
        nn.manual_seed(3)
        masks.append(F.dropout(x))
    np.testing.assert_array_equal(*masks)


@dataclasses.dataclass
class Weather:
    wind: object


HOLDERS = {
    "Resident": (lambda: td.zeros(1), lambda wind, k: wind.fill(k), lambda wind: wind),
    "array": (lambda: np.zeros(1, f32), lambda wind, k: wind.fill(k), lambda wind: wind),
    "list": (lambda: [0], lambda wind, k: wind.__setitem__(0, k), lambda wind: np.float32(wind)),
    "nested": (
        lambda: {"a": (td.zeros(1),)},
        lambda wind, k: wind["a"][0].fill(k),
        lambda wind: wind["a"][0],
    ),
    "object": (lambda: Weather(td.zeros(1)), lambda held, k: held.wind.fill(k), lambda held: held.wind),
    "Scalar": (
        lambda: Weather(None),
        lambda held, k: setattr(held, "wind", td.sum(td.full(k, 1.0))),
        lambda held: td.full(1, held.wind),
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("by_name", [False, True])
def test_an_operation_takes_its_arguments_as_they_were(compute_tier, holder, by_name):
    make, change, array_of = HOLDERS[holder]
    blow = nn.op(lambda x, wind: product(x, array_of(wind)), lambda g, x, wind: product(g, array_of(wind)))
    x, wind, results = nn.Device(compute_tier).tensor([1.0], requires_grad=True), make(), []
    for k in (1, 2, 3):
        change(wind, k)
        results.append(blow(x, wind=wind) if by_name else blow(x, wind))
    change(wind, 100)
    sum(results).backward()
    assert [each.item() for each in results] == [1, 2, 3] and x.grad.item() == 6


def test_an_operation_takes_what_it_captures_as_it_was(tier):
    wind, gain = td.zeros(1), 0.0

    @td.kernel
    def amplify(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] *= gain

    blow, louder = nn.op(lambda x: product(x, wind), product), nn.op(lambda x: amplify(x) or x, product)
    x, results = nn.Device(tier).tensor([1.0]), []
    for gain in (1.0, 2.0, 3.0):
        wind.fill(gain)
        results += [blow(x), louder(x)]
    assert [each.item() for each in results] == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_forward_has_run_before_backward(compute_tier, is_captured, is_recorded):
    saved = td.zeros(1)

    def forward(x, slope=saved):
        multiply(x, td.full(1, 2.0), slope)
        return product(x, td.copy(x))

    square = nn.op(forward, lambda g, x, slope=saved: product(g, slope))
    x = nn.Device(compute_tier).tensor([3.0], requires_grad=True)

    def differentiate():
        for k in (1, 2):
            (square(x * k) if is_captured else square(x * k, saved)).backward()

    (td.program(differentiate) if is_recorded else differentiate)()
    assert (x.grad.item(), saved.read()[0]) == (6 + 24, 12)


def test_backward_may_write_a_resident_that_it_is_given(tier):
    def backward(g, x, wind, calls):
        add_one(calls)
        return product(g, wind)

    blow = nn.op(lambda x, wind, calls: product(x, wind), backward)
    x, wind, calls = nn.Device(tier).tensor([1.0], requires_grad=True), td.full(1, 2.0), td.zeros(1)
    total = blow(x, wind, calls) + blow(x, wind, calls)
    wind.fill(0.0)
    total.backward()
    assert (x.grad.item(), calls.read()[0]) == (4, 2)


def scaled(x, k):
    return product(x, td.full(1, k))


def test_backward_gets_the_very_objects_that_forward_got(cpu):
    steel, log = Weather(threading.Lock()), []

    def backward(g, x, material, log):
        log.append(material)
        return scaled(g, 2.0 if material is steel else 5.0)

    stretch = nn.op(lambda x, material, log: x, backward)
    x = nn.Device().tensor([1.0], requires_grad=True)
    (stretch(x, steel, log) + stretch(x, steel, log)).backward()
    assert x.grad.item() == 4 and len(log) == 2 and log[0] is log[1] is steel


@pytest.mark.parametrize("source", ["number", "Resident", "array", "class", "slot", "tensor"])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_backward_sees_what_it_captures_as_forward_did(cpu, source, is_recorded):
    class Settings:
        __slots__ = ("own",)
        shared = 0.0

    device, settings, wind, host = nn.Device(), Settings(), td.zeros(1), np.zeros(1, f32)
    number, tensor, x = 0.0, device.tensor([0.0]), device.tensor([1.0], requires_grad=True)
    factor = {
        "number": lambda: td.full(1, number),
        "Resident": lambda: wind.reshape(1, 1).ravel(),
        "array": lambda: host,
        "class": lambda: td.full(1, settings.shared),
        "slot": lambda: td.full(1, settings.own),
        "tensor": lambda: tensor.resident(),
    }[source]
    blow = nn.op(lambda x: product(x, factor()), lambda g, x: product(g, factor()))

    def change(k):
        nonlocal number
        number = host[0] = Settings.shared = settings.own = k
        wind.fill(k)
        tensor.fill_(k)

    def differentiate():
        total = sum([change(k) or blow(x) for k in (1.0, 2.0)])
        change(100.0)
        total.backward()

    (td.program(differentiate) if is_recorded else differentiate)()
    assert x.grad.item() == 3 and np.asarray(factor())[0] == 100


@pytest.mark.parametrize(
    "use",
    [
        lambda x, a: x.device.tensor(a),
        lambda x, a: x.device.tensor([[a], [a]]),
        lambda x, a: x + a,
        lambda x, a: a * x,
        lambda x, a: x @ a,
        lambda x, a: x[a.astype(int)],
        lambda x, a: x.copy_(a),
        lambda x, a: setattr(x, "data", a),
        lambda x, a: x.requires_grad_().backward(a),
        lambda x, a: F.mse_loss(x, a),
        lambda x, a: nn.Parameter(a),
        lambda x, a: nn.LayerNorm(2, bias=False).load_state_dict({"weight": a}),
        lambda x, a: nn.save({"weight": a}, "never written"),
        lambda x, a: nn.op(product, product)(x, a),
        lambda x, a: td.resident([a]),
    ],
)
def test_a_masked_array_is_refused(cpu, use):
    with pytest.raises(TypeError, match="mask would be ignored"):
        use(nn.Device().tensor([1.0, 2.0]), np.ma.array(np.float32([0, 1]), mask=[True, False]))


@pytest.mark.parametrize(
    "make",
    [
        lambda a: td.resident([a, a]),
        lambda a: td.resident(([a.data], [a]), f32),
        lambda a: td.resident([1.0, a[0]]),
        lambda a: td.resident(collections.deque([a, a])),
        lambda a: td.resident([(a,)], np.dtype([("v", f32, 2)])),
        lambda a: td.zeros((1, 2)).write([a]),
        lambda a: td.zeros((1, 2)).fill([a]),
        lambda a: nn.Device().tensor(collections.deque([a, a])),
    ],
)
def test_masked_rows_are_refused(cpu, make):
    with pytest.raises(TypeError, match="mask would be ignored"):
        make(np.ma.array(np.float32([0, 1]), mask=[True, False]))


@pytest.mark.parametrize("write", WRITES)
def test_the_resident_of_a_broadcast_is_read_only(tier, write):
    x = nn.Device(tier).tensor([1.0])
    WRITES[write](td.full(2, 1.0))
    lent = x.expand(2).resident()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"read-only.*broadcast.*clone"):
            WRITES[write](lent)
    assert product(lent, lent).read().tolist() == [1, 1] and x.item() == 1


def test_a_carried_name_does_not_hide_a_read_only_resident(cpu):
    lent = nn.Device().tensor([1.0]).expand(2).resident()

    @td.program
    def swap():
        u, v = lent, td.zeros(2)
        for _ in td.loop(max_iterations=2):
            add_one(v)
            u, v = v, u

    with pytest.raises(ValueError, match="read-only"):
        swap()


def test_a_read_only_resident_is_computed_by_the_recording_that_takes_it(tier):
    x, kept = nn.Device(tier).tensor([3.0]), []

    def square():
        kept.append(lent := x.expand(2).resident())
        return x.device.tensor(product(lent, lent))

    with td.fuse():
        fused = square()
    assert fused.tolist() == td.program(square)().tolist() == [9, 9]
    assert [each.read().tolist() for each in kept] == [[3, 3]] * 2


def test_a_program_reads_but_cannot_write_the_resident_of_a_captured_slice(compute_tier):
    x = nn.Device(compute_tier).tensor([1.0, 2.0, 3.0])

    @td.program
    def lost():
        add_one(x[1:].resident())

    @td.program
    def copied_back():
        x[1:].copy_(x.device.tensor(product(x[1:].resident(), x[:2].resident())))

    @td.program
    def as_an_argument(part):
        add_one(part.resident())

    with pytest.raises(ValueError, match=r"read-only.*slice or transpose.*as an argument"):
        lost()
    for _ in range(2):
        copied_back()
        as_an_argument(x[::2])
    assert x.tolist() == [3, 4, 15]


class Interrupted(Exception):
    pass


def raising(work):
    with contextlib.suppress(Interrupted), td.fuse():
        work()
        raise Interrupted


def raising_inside(work):
    with td.fuse():
        raising(work)


def raising_outside(work):
    raising(lambda: raising_inside(work))


@pytest.mark.parametrize("fail", [raising, raising_inside, raising_outside])
def test_a_tensor_survives_a_fuse_scope_that_raises(tier, fail):
    x = nn.Device(tier).tensor([1.0, 2.0], requires_grad=True)
    y, kept = x * 3, []
    z = y * y

    def work():
        kept.extend([y.resident(), x.device.tensor(y.resident(), dtype=int), y + 1])
        add_one(y.resident())

    fail(work)
    assert [np.asarray(each).tolist() for each in (y, z, *kept)] == [[3, 6], [9, 36], [3, 6], [3, 6], [4, 7]]
    z.sum().backward()
    assert x.grad.tolist() == [18, 36]


def test_a_tensor_survives_a_fuse_scope_that_raises_in_a_program(compute_tier):
    @td.program
    def doubled(x):
        y = x * 2
        with contextlib.suppress(Interrupted), td.fuse():
            add_one(y.resident())
            raise Interrupted
        return y

    assert doubled(nn.Device(compute_tier).tensor([1.0])).item() == 2


def test_a_tensor_survives_a_fuse_scope_that_no_tier_can_run(cpu, webgl2):
    y = nn.Device("cpu").tensor([1.0]) * 2
    with pytest.raises(td.TierError), td.fuse():
        y.resident()
        with td.using(prefer=["webgl2"]):
            wide = td.zeros(1, td.f64)
            td.kernel(_halve)(wide)
    assert y.item() == 2


def _halve(x: Array[td.f64]) -> None:
    for i in range(len(x)):
        x[i] *= 0.5


def test_an_operation_whose_forward_was_dropped_says_so(tier):
    x, wind, results = nn.Device(tier).tensor([1.0]), td.full(1, 2.0), []
    raising(lambda: results.append(nn.op(product, product)(x, wind)))
    with pytest.raises(TypeError, match="fuse scope that raised"):
        results[0].item()


def test_a_replay_reaches_a_slice_that_was_lent_after_its_recording(cpu):
    x = nn.Device().tensor([1.0, 2.0])

    @td.program
    def double():
        x.mul_(2)

    double()
    lent = x[1:].resident()
    double()
    assert lent.read().tolist() == [8]
