"""Gradients and optimisers in programs: what the undecorated function gives, or an error."""

import numpy as np
import pytest

import treadle as td
from treadle import nn


@pytest.fixture
def w(compute_tier):
    return nn.Device(compute_tier).tensor([1.0, 2.0], requires_grad=True)


def through(path, w):
    """A tensor that depends on `w` through a program."""
    computed = w * 1

    @td.program
    def tripled(x):
        return 3 * x

    @td.program
    def captures(is_leaf):
        return {"y": [3 * (w if is_leaf else computed)]}

    @td.program
    def loops():
        total = w.device.tensor([0.0, 0.0])
        for _ in td.loop(max_iterations=3):
            total = total + w
        return total

    @td.program
    def after_inference():
        return 3 * w

    with nn.no_grad():
        after_inference()
    return {
        "leaf": lambda: tripled(w),
        "computed": lambda: tripled(w.detach()) * 0 + tripled(computed),
        "twice": lambda: tripled(tripled(w) / 3).relu(),
        "captured leaf": lambda: captures(True)["y"][0],
        "captured result": lambda: captures(False)["y"][0],
        "loop": loops,
        "after no_grad": after_inference,
    }[path]()


@pytest.mark.parametrize("path", ["leaf", "computed", "twice"])
def test_the_gradient_of_an_argument_passes_through_a_program(w, path):
    (through(path, w) + w).sum().backward()
    assert w.grad.tolist() == [4, 4]


@pytest.mark.parametrize("path", ["captured leaf", "captured result", "loop", "after no_grad"])
def test_another_gradient_that_would_pass_through_a_program_is_refused(w, path):
    y = through(path, w)
    assert y.tolist() == [3, 6]
    for loss in (y.sum(), (y + w).sum()):
        with pytest.raises(RuntimeError, match=r"miss a part of the gradient.*program.*detach"):
            loss.backward()
    assert w.grad is None
    (y.detach() * w).sum().backward()
    assert w.grad.tolist() == [3, 6]


def test_a_backward_pass_in_a_program_does_not_stop_at_its_argument(w):
    @td.program
    def differentiate(x):
        (x * w).sum().backward()

    differentiate(w.detach() * 2)
    assert w.grad.tolist() == [2, 4]
    differentiate(w * 2)
    assert w.grad.tolist() == [6, 12]


def test_a_program_may_differentiate_a_captured_view(w):
    tied = w[::-1]

    @td.program
    def differentiate(x):
        (tied * x).sum().backward()

    for _ in range(3):
        differentiate(w.device.tensor([1.0, 10.0]))
    assert w.grad.tolist() == [30, 3]


def test_a_tensor_is_carried_through_a_loop(w):
    @td.program
    def power(x):
        for _ in td.loop(max_iterations=3):
            x = x * w
        return x

    assert power(w.device.tensor([[1.0, 1.0]] * 2)).tolist() == [[1, 8]] * 2


def after_a_loop(w, x):
    for _ in td.loop(max_iterations=2):
        x = x * w
    (x + w).sum().backward()


def within_a_loop(w, x):
    for _ in td.loop(max_iterations=2):
        x = x * w
        x.sum().backward(retain_graph=True)


def after_a_branch(w, x):
    if td.sum(x.resident()) > 0:
        x = x * w
    (x + w).sum().backward()


def from_the_leaf(w, x):
    y = w
    for _ in td.loop(max_iterations=2):
        y = y * x
    y.sum().backward()


@pytest.mark.parametrize(
    ("function", "gradient"),
    [(after_a_loop, [3, 5]), (within_a_loop, [3, 5]), (after_a_branch, [2, 2]), (from_the_leaf, [1, 1])],
)
def test_only_an_arguments_gradient_passes_through_device_control_flow(w, function, gradient):
    program, x = td.program(function), w.device.tensor([1.0, 1.0])

    @td.program
    def capturing(x):
        program(w, x)

    with pytest.raises((RuntimeError, td.CompileError), match=r"(?s)gradient.*detach"):
        capturing(x)
    assert w.grad is None
    program(w, x)
    assert w.grad.tolist() == gradient


def test_a_copy_in_place_does_not_hide_a_gradient(w):
    buffer = w.device.tensor([0.0, 0.0]).copy_(w * 2)
    with pytest.raises(RuntimeError, match="in place"):
        (buffer * w).sum().backward()


OPTIMISERS = {
    "Adam": lambda params: nn.optim.Adam(params, lr=0.1),
    "AdamW": lambda params: nn.optim.AdamW(params, lr=0.1, weight_decay=0.5),
    "momentum": lambda params: nn.optim.SGD(params, 0.1, 0.9, 0.5, 0.25),
    "SGD": lambda params: nn.optim.SGD(params, lr=0.1, weight_decay=0.5),
}


def in_turn(decorate, optimiser, a, b):
    @decorate
    def step(p):
        optimiser.zero_grad()
        (p * p).sum().backward()
        optimiser.step()

    for p in (a, b, a, a, b):
        step(p)


def in_one_program(decorate, optimiser, a, b):
    @decorate
    def steps():
        for _ in td.loop(max_iterations=2):
            for p in (a, b):
                (p * p).sum().backward()
                optimiser.step()
                optimiser.zero_grad()

    steps()
    steps()


def as_the_device_decides(decorate, optimiser, a, b):
    @decorate
    def step(choice):
        optimiser.zero_grad()
        if choice[0] > 0:
            (a * a).sum().backward()
        else:
            (b * b).sum().backward()
        optimiser.step()

    for choice in (1, 0, 0, 1):
        step(td.full(1, choice))


def in_separate_parts(decorate, optimiser, a, b):
    @decorate
    def differentiate(p):
        (p * p).sum().backward()

    @decorate
    def update():
        optimiser.step()

    update()
    for p, step in ((a, update), (b, optimiser.step), (a, update), (b, update)):
        optimiser.zero_grad(set_to_none=step is update)
        differentiate(p)
        step()


def zeroed_by_hand(decorate, optimiser, a, b):
    @decorate
    def step():
        for p in (a, b):
            if p.grad is not None:
                p.grad.zero_()
        (a * a).sum().backward()
        optimiser.step()

    for _ in range(3):
        step()


def with_a_schedule_inside(decorate, optimiser, a, b):
    @decorate
    def step():
        optimiser.zero_grad()
        (a * b).sum().backward()
        optimiser.step()
        optimiser.param_groups[0]["lr"] *= 0.5

    for _ in range(3):
        step()


def outcome(tier, training, optimiser, decorate):
    device = nn.Device(tier)
    a, b = (device.tensor([1.0, k], requires_grad=True) for k in (2.0, 3.0))
    training(decorate, OPTIMISERS[optimiser]([a, b]), a, b)
    return [(p.tolist(), None if p.grad is None else p.grad.tolist()) for p in (a, b)]


@pytest.mark.filterwarnings("ignore:.*record")
@pytest.mark.parametrize(
    ("training", "optimiser"),
    [
        *((in_separate_parts, name) for name in OPTIMISERS),
        (in_turn, "Adam"),
        (in_one_program, "momentum"),
        (as_the_device_decides, "AdamW"),
        (zeroed_by_hand, "SGD"),
        (with_a_schedule_inside, "SGD"),
    ],
)
def test_a_parameter_without_a_gradient_is_left_alone(compute_tier, training, optimiser):
    expected = outcome("cpu", training, optimiser, lambda function: function)
    assert outcome(compute_tier, training, optimiser, td.program) == expected


def test_adam_moves_each_of_two_parameters_by_one_step(compute_tier):
    a, b = (nn.Device(compute_tier).tensor([1.0], requires_grad=True) for _ in range(2))
    optimiser = nn.optim.Adam([a, b], lr=0.1)

    @td.program
    def steps():
        for p in (a, b):
            optimiser.zero_grad()
            p.sum().backward()
            optimiser.step()

    steps()
    np.testing.assert_allclose([a.item(), b.item()], 0.9, rtol=1e-6)


def test_a_gradient_that_is_held_outlives_the_next_replay(w):
    @td.program
    def differentiate(scale: float):
        w.grad = None
        (w * scale).sum().backward()

    differentiate.plan(1.0)
    assert w.grad is None
    held = [differentiate(scale) or w.grad for scale in (1.0, 2.0, 3.0)]
    w.grad = None
    assert [each.tolist() for each in held] == [[1, 1], [2, 2], [3, 3]] and w.grad is None


def test_values_and_indices_stay_a_pair(cpu, tmp_path):
    @td.program
    def best(x):
        return x.max(1)

    @td.program
    def summed(pair):
        values, indices = pair
        return values + indices

    x = nn.Device().tensor([[1.0, 5.0, 2.0], [7.0, 0.0, 3.0]])
    values, indices = best(x)
    assert (values.tolist(), indices.tolist(), summed(best(x)).tolist()) == ([5, 7], [1, 0], [6, 7])
    best.plan(x).save(tmp_path / "best.trdl")
    assert td.load(tmp_path / "best.trdl")(x.data()).tolist() == [5, 7]


def test_a_recorded_step_recovers_from_a_bad_label(compute_tier):
    device = nn.Device(compute_tier)
    layer = nn.Linear(1, 2).to(device)
    state = {name: each.data() for name, each in layer.state_dict().items()}

    @td.program
    def differentiate(labels):
        layer.zero_grad()
        (loss := nn.functional.cross_entropy(layer(device.tensor([[0.0]])), labels)).backward()
        return loss

    with pytest.raises(IndexError):
        differentiate(device.tensor([2])).item()
    layer.load_state_dict(state)
    assert differentiate(device.tensor([1])).item() > 0 > layer.bias.grad[1].item()


def test_what_a_program_leaves_on_the_host_is_computed_in_its_turn(w):
    doubles = []

    @td.program
    def step():
        w.grad = None
        (w * w).sum().backward()
        w.data = w.data - 0.25 * w.grad
        doubles.append(w.detach() * 2)

    for _ in range(3):
        step()
    assert w.tolist() == [0.125, 0.25] and [each[0].item() for each in doubles] == [1, 0.5, 0.25]


def test_an_argument_changes_in_place_as_it_does_without_the_decorator(w):
    @td.program
    def double(x):
        x *= 2

    @td.program
    def clear(x):
        x.zero_()

    w.sum().backward()
    double(w.grad)
    assert w.grad.tolist() == [2, 2]
    clear(w.grad[1:])
    assert w.grad.tolist() == [2, 0]


def own_optimiser(decorate, a, b):
    @decorate
    def differentiate(p):
        (p * p).sum().backward()

    @decorate
    def update():
        with nn.no_grad():
            for p in (a, b):
                if p.grad is not None:
                    p -= 0.125 * (p.grad + p)
                p.grad = None

    for used in ([a, b], [a], [b], [], [a], [a], [a, b]):
        for p in used:
            differentiate(p)
        update()


def update_in_a_loop(decorate, a, b):
    @decorate
    def step():
        a.grad = b.grad = None
        (a * a).sum().backward()
        for _ in td.loop(max_iterations=2):
            with nn.no_grad():
                for p in (a, b):
                    if p.grad is not None:
                        p.sub_(0.125 * (p.grad + p))

    (a * b).sum().backward()
    step()
    step()


@pytest.mark.parametrize("training", [own_optimiser, update_in_a_loop])
def test_grad_is_none_where_it_is_without_the_decorator(compute_tier, training):
    def weights(tier, decorate):
        device = nn.Device(tier)
        a, b = (device.tensor([1.0, k], requires_grad=True) for k in (2.0, 3.0))
        training(decorate, a, b)
        return a.tolist(), b.tolist()

    assert weights(compute_tier, td.program) == weights("cpu", lambda function: function)


def test_a_step_that_keeps_its_gradient_reads_nothing_back(w):
    recordings = []

    @td.program
    def step():
        recordings.append(1)
        if w.grad is not None:
            w.grad.zero_()
        (w * w).sum().backward()

    for _ in range(3):
        step()
    with td.trace() as report:
        step()
    assert (report.readbacks, w.grad.tolist()) == (0, [2, 4]) and len(recordings) <= 3


def test_a_grad_that_the_device_decides_on_is_right_or_refused(w):
    @td.program
    def has_gradient(choice):
        w.grad = None
        if choice[0] > 0:
            w.sum().backward()
        return td.full(1, int(w.grad is not None))

    assert has_gradient(td.full(1, 1)).read()[0] == 1
    with pytest.raises(RuntimeError, match=r"only the device knows whether it is None.*zero_"):
        has_gradient(td.full(1, 0)).read()


def test_a_tensor_that_a_program_stores_is_not_overwritten(cpu):
    device, last, kept = nn.Device(), {}, []

    @td.program
    def remember(x):
        last["double"] = x * 2

    for k in (1.0, 2.0, 3.0):
        remember(device.tensor([k]))
        kept.append(last["double"])
    assert [each.item() for each in kept] == [2, 4, 6]
