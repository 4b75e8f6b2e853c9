"""The deferred graph, the kernels under it, gradients against finite differences, and mistakes."""

import asyncio
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.conftest import COMPUTE_GPUS
from tests.tensor_cases import CASES, OURS, case, spread, weights_for, with_gradients
from treadle import Array, f32, nn
from treadle.nn import functional as F


@pytest.fixture
def device():
    return nn.Device()


def check_gradients(device, case, step=2e-3):
    """Compares each input's gradient with a central difference, along random directions."""
    result, gradients = with_gradients(device, case)
    weights, random = weights_for(result), np.random.default_rng(0)

    def total(at, moved):
        inputs = [device.tensor(moved if k == at else each) for k, each in enumerate(case.inputs)]
        return np.sum(case.function(OURS, *inputs).data() * weights, dtype=np.float64)

    noise = 3e-7 * np.abs(result * weights).sum() / step
    for at, (start, gradient) in enumerate(zip(case.inputs, gradients, strict=True)):
        for _ in range(2 if start.dtype == np.float32 else 0):
            shift = step * random.choice([-1, 1], start.shape)
            measured = (total(at, start + shift) - total(at, start - shift)) / (2 * step)
            allowed = noise + 2e-3 * np.linalg.norm(gradient.ravel())
            assert abs((gradient * shift).sum() / step - measured) <= allowed, f"the gradient of input {at}"


@pytest.mark.parametrize("name", [name for name, each in CASES.items() if each.is_smooth])
def test_gradients_agree_with_finite_differences(device, name):
    check_gradients(device, CASES[name])


@td.kernel
def scaled_product(k: f32, a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = k * a[i] * b[i]


def times(a, b, k):
    out = td.zeros_like(a)
    scaled_product(k, a.ravel(), b.ravel(), out.ravel())
    return out


multiply = nn.op(times, lambda g, a, b, k: (times(g, b, k), times(g, a, k)))


def test_an_operation_from_kernels_is_deferred_and_differentiable(tier):
    device = nn.Device(tier)
    x = device.tensor(spread(2, 3))
    with td.trace() as report:
        y = multiply(x, x, 3.0)
    assert not report.groups and y.shape == (2, 3)
    np.testing.assert_array_equal(y, 3 * x.data() * x.data())
    check_gradients(device, case(lambda F, a, b: multiply(a, b.T, k=3.0), (2, 3), (3, 2)))


@td.kernel
def double(x: td.Array[td.f32]) -> None:
    for i in range(len(x)):
        x[i] *= 2.0


def doubled_in_place(x, *others):
    for each in (x, *others):
        double(each)
    return x


@pytest.mark.parametrize("values", [[1.0, 2.0], []])
def test_an_operation_that_overwrites_its_inputs_changes_no_other_tensor(tier, values):
    device = nn.Device(tier)
    a, b = (device.tensor(values, requires_grad=True) for _ in range(2))
    y = nn.op(doubled_in_place, doubled_in_place)(a)
    ((y + b) * 3).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([6] * len(values), [3] * len(values))
    assert y.tolist() == [2 * each for each in values] and a.tolist() == values


def test_a_program_records_an_operation_once(cpu):
    @td.program
    def squared(x):
        return multiply(x, x + 1, 1.0)

    with td.trace() as report:
        assert squared(nn.Device().tensor([2.0])).item() == 6
    assert sum(group.calls.count("scaled_product") for group in report.groups) == 1


@pytest.mark.parametrize(
    "backward",
    [
        lambda g, a, b, k: (times(g, a, k), times(g, b, k)),
        lambda g, a, b, k: (times(g, b, k), times(g, a, 1.05 * k)),
        lambda g, a, b, k: (times(g, b, k), None),
    ],
    ids=["swapped", "scaled", "missing"],
)
def test_the_checker_catches_a_wrong_rule(device, backward):
    wrong = nn.op(times, backward)
    with pytest.raises(AssertionError, match="the gradient of input"):
        check_gradients(device, case(lambda F, a, b: wrong(a, b.T, 3.0), (2, 3), (3, 2)))


def test_a_chain_runs_only_when_read_and_as_one_dispatch(compute_tier):
    device, arrays = nn.Device(compute_tier), (spread(5, 3), spread(3), spread(5, 1))
    with td.trace() as report:
        a, b, c = map(device.tensor, arrays)
        out, unrelated = a.add(b).mul(c).relu(), a.exp()
    assert not report.groups
    np.testing.assert_array_equal(out.data(), np.maximum((arrays[0] + arrays[1]) * arrays[2], 0))
    report, on_gpu = device.last_report, compute_tier in COMPUTE_GPUS
    assert [group.calls for group in report.groups] == [["add", "mul", "relu"]]
    assert (report.tier, report.dispatches, report.readbacks) == (compute_tier, on_gpu, on_gpu)
    np.testing.assert_array_equal(asyncio.run(out.data_async()), out.resident().read())
    assert not device.last_report.groups and unrelated.shape == (5, 3)


def test_only_what_is_held_or_needed_is_kept(cpu):
    device = nn.Device()
    x = device.tensor(np.ones(1000), requires_grad=True)
    gc.collect()
    before = td.memory().bytes
    held = x + 1
    out = ((held * 2).exp() + 3).relu()
    out.data()
    assert td.memory().bytes - before == 3 * 4000
    assert (held.data() == 2).all() and not device.last_report.groups


def test_a_graph_may_be_deeper_than_the_recursion_limit(cpu):
    y = x = nn.Device().tensor([1.0], requires_grad=True)
    depth = sys.getrecursionlimit() + 100
    with td.using(fusion=False):
        for _ in range(depth):
            y = y + x
        y.backward()
        assert y.item() == x.grad.item() == depth + 1


def test_threads_may_read_the_same_pending_tensor(device):
    x = device.tensor(spread(64))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            shared = (x + 1) * 2
            for k, result in enumerate(pool.map(lambda k, y=shared: (y + k).data(), range(8))):
                np.testing.assert_array_equal(result, (x.data() + 1) * 2 + k)


def test_a_tensor_is_a_private_copy(device):
    array, resident = np.arange(4), td.arange(4, dtype=np.int64)
    pending = device.tensor(array, shape=(2, -1)) + device.tensor(resident, shape=(2, 2))
    array[:] = 0
    resident.fill(0)
    assert pending.dtype == np.int32 and pending.tolist() == [[0, 2], [4, 6]]


def test_equal_leaves_have_gradients_of_their_own(device):
    a, b = (device.tensor(3.0, requires_grad=True) for _ in range(2))
    (total := a + b).backward(retain_graph=True)
    a.grad *= 5
    assert (a.grad.item(), b.grad.item()) == (5, 1)
    total.backward()
    assert (a.grad.item(), b.grad.item()) == (6, 2)
    (product := a * b).backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        product.backward()
    with nn.no_grad():
        assert not (a * b).requires_grad
    assert not (a.detach() * 2).requires_grad


@pytest.mark.parametrize(("m", "k", "n"), [(37, 19, 70), (1, 5, 33), (40, 3, 1), (5, 1100, 9)])
def test_products_of_any_layout(tier, m, k, n):
    device, random = nn.Device(tier), np.random.default_rng(0)
    a, b = random.integers(-9, 9, (2, m, k + 1)), random.integers(-9, 9, (k, n))
    x, y = device.tensor(a, dtype=f32)[:, :, 1:], device.tensor(b.T, dtype=f32).T
    np.testing.assert_array_equal(x @ y, a[:, :, 1:] @ b)
    np.testing.assert_array_equal(y.T @ x.transpose(1, 2), b.T @ a[:, :, 1:].swapaxes(1, 2))
    np.testing.assert_array_equal(x.int() @ y.int(), a[:, :, 1:] @ b)


def test_a_product_and_what_follows_it_are_one_dispatch_with_the_bits_of_the_cpu(compute_gpu):
    a, b, bias = spread(131, 21), spread(21, 135), spread(135)
    on_gpu, on_cpu = ((nn.Device(tier).tensor(a) @ b + bias).relu() for tier in (compute_gpu, "cpu"))
    assert on_gpu.data().tobytes() == on_cpu.data().tobytes()
    assert on_gpu.device.last_report.dispatches == 1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda a, b: a + b,
        lambda a, b: a @ b,
        lambda a, b: a.reshape(b.shape),
        lambda a, b: a.expand(b.shape),
        lambda a, b: nn.cat([a, b]),
        lambda a, b: nn.where(a > 0, b, 0),
        lambda a, b: F.linear(a, b),
        lambda a, b: F.conv2d(a, b),
        lambda a, b: F.layer_norm(a, b.shape),
        lambda a, b: F.mse_loss(a, b),
        lambda a, b: F.cross_entropy(a, b.int()),
        lambda a, b: a.requires_grad_().backward(b),
    ],
)
def test_a_shape_mistake_shows_both_shapes_at_once(device, mistake):
    with pytest.raises(ValueError) as caught:
        mistake(device.tensor(np.ones((2, 3, 4))), device.tensor(np.ones((5, 6))))
    assert "(2, 3, 4)" in str(caught.value) and "(5, 6)" in str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda x: x + nn.Device("cpu").tensor(1.0), ValueError, "different devices"),
        (lambda x: nn.Device("metal"), ValueError, "webgpu"),
        (lambda x: x.sum(2), ValueError, "dimension 2"),
        (lambda x: x[:0].max(), ValueError, "empty"),
        (lambda x: x.item(), ValueError, "not one number"),
        (lambda x: x[2], IndexError, "out of range"),
        (lambda x: x[x > 0], TypeError, "where"),
        (lambda x: x.int().requires_grad_(), TypeError, "floats"),
        (lambda x: x.backward(), RuntimeError, "requires_grad"),
        (lambda x: x + "text", TypeError, "floats, integers or bools"),
        (lambda x: x.device.tensor([2**40]), OverflowError, "i32"),
        (lambda x: x.device.tensor(td.resident(np.int64([2**40]))).data(), OverflowError, "i32"),
        (lambda x: F.relu(x.data()), TypeError, "device.tensor"),
        (lambda x: F.max_pool2d(x[None], 3), ValueError, "does not fit"),
        (lambda x: F.embedding(x.device.tensor([-1]), x).data(), IndexError, "out of range"),
        (lambda x: F.cross_entropy(x, [0, 3]).data(), IndexError, "label"),
        (lambda x: nn.op(lambda a: None, times)(x), TypeError, "must return a Resident"),
        (lambda x: nn.optim.Adam([x], lr=-1), ValueError, "lr"),
    ],
)
def test_other_mistakes_are_explained(device, mistake, error, text):
    with pytest.raises(error, match=text):
        mistake(device.tensor(np.ones((2, 3))))


def test_a_view_of_a_weight_serves_every_step(device):
    w = device.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    tied, optimiser = w.T[0], nn.optim.SGD([w], lr=0.25)
    for _ in range(2):
        optimiser.zero_grad()
        (tied * tied).sum().backward()
        optimiser.step()
    assert w.tolist() == [[0.25, 2], [0.75, 4]]


def test_methods_that_work_in_place(device):
    w = device.tensor([1.0, 8.0], requires_grad=True)
    (w * w).sum().backward()
    with nn.no_grad():
        w.sub_(w.grad.clamp_(max=4), alpha=0.25).mul_(4).div_(2).add_(1)
    assert w.tolist() == [2, 15] and w.grad.fill_(3).tolist() == [3, 3]
    for misuse in (lambda: device.tensor([0.0, 0.0]).add_(w), lambda: device.tensor([1]).div_(2)):
        with pytest.raises(RuntimeError, match="would lose"):
            misuse()
