"""A change in place reaches every name and view of a tensor, and their gradients, as it does in PyTorch."""

import gc
import random

import numpy as np
import pytest

import treadle as td
from tests.tensor_cases import spread
from treadle import nn
from treadle.nn import functional as F

VIEWS = [
    "{}",
    "{}[1:]",
    "{}[..., ::2]",
    "{}[None]",
    "{}.transpose(0, -1)",
    "{}[:1].expand(2, *{0}[:1].shape)",
    "{}.detach()",
    "{} * 1",
]
CHANGES = [
    "{} += w.sum()",
    "{} *= 1.5",
    "{0} -= {0} + w[1]",
    "{}[:1] += w[0]",
    "F.relu({}, inplace=True)",
    "with lib.no_grad(): {} -= 0.25",
]


def outcome(lines, library, functional, tensor):
    x, w = tensor(spread(3, 4), requires_grad=True), tensor(np.float32([0.5, -2]), requires_grad=True)
    names = {"lib": library, "F": functional, "w": w, "t0": x * 2, "plain": tensor(spread(4, 3))}
    exec("\n".join(["t1 = plain", *lines]), names)
    every = [each for name, each in names.items() if name[0] == "t"]
    sum(((k + 1) * each.exp()).sum() for k, each in enumerate(every)).backward()
    gradients = (np.zeros(each.shape) if each.grad is None else each.grad for each in (x, w))
    return [np.array(each.tolist()) for each in (*every, *gradients)]


def test_random_views_and_changes_agree_with_pytorch(cpu):
    torch, choose, compared = pytest.importorskip("torch"), random.Random(0), 0
    for _ in range(40):
        lines, count = [], 2
        for _ in range(6):
            name = f"t{choose.randrange(count)}"
            if choose.random() < 0.6:
                lines.append(f"t{count} = " + choose.choice(VIEWS).replace("{}", "{0}").format(name))
                count += 1
            else:
                lines.append(choose.choice(CHANGES).format(name))
        try:
            expected = outcome(lines, torch, torch.nn.functional, torch.tensor)
        except RuntimeError:
            continue
        compared += 1
        for ours, theirs in zip(outcome(lines, nn, F, nn.Device().tensor), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, err_msg="\n".join(lines))
    assert compared > 25


@pytest.mark.parametrize("state", ["pending", "stored", "lent"])
def test_every_name_sees_an_augmented_assignment(tier, state):
    def add_ten(argument):
        argument += 10

    a = nn.Device(tier).tensor([[0.0, 1.0], [2.0, 3.0]])
    a = a * 1 if state == "pending" else a
    lent = a.resident() if state == "lent" else None
    holder, row, before = nn.Module(), a[1], a * 1
    holder.buffer, items = a, [a]
    add_ten(a)
    holder.buffer *= 2
    items[0] -= 1
    a[:, 0] /= 2
    assert holder.buffer is items[0] is a and a.tolist() == [[9.5, 21], [11.5, 25]]
    assert (row.tolist(), before.tolist()) == ([11.5, 25], [[0, 1], [2, 3]])
    assert lent is None or lent.read().tolist() == a.tolist()


def test_augmented_assignments_wait_and_share_a_dispatch(compute_tier):
    a = nn.Device(compute_tier).tensor([1.0, -3.0])
    with td.trace() as report:
        a += 1
        a *= 2
        F.relu(a, inplace=True)
    assert report.dispatches == 0 and a.tolist() == [4, 0] and len(a.device.last_report.groups) == 1


def test_an_old_view_keeps_no_later_contents_alive(cpu):
    a = nn.Device().tensor(np.zeros(1000))
    row = a[:1]
    gc.collect()
    before = td.memory().bytes
    for _ in range(20):
        a += 1
        a.data()
    assert td.memory().bytes <= before + 4000 and row.item() == 20


@pytest.mark.parametrize("is_lent", [False, True])
def test_gradient_rules_keep_the_old_contents(cpu, is_lent):
    x = nn.Device().tensor([0.0], requires_grad=True)
    y = x.exp()
    if is_lent:
        y.resident()
    z = y * y
    y *= x + 3
    (y + z).backward()
    assert (y.item(), x.grad.item()) == (3, 4 + 2)


def test_where_pytorch_refuses_only_the_name_is_rebound(cpu):
    device = nn.Device()
    w = device.tensor([1.0], requires_grad=True)
    for old, other in (
        (device.tensor([1]), 0.5),
        (device.tensor(1.0), w),
        (w[:1], 1),
        ((w * 1).expand(2), 1),
    ):
        new, expected = old, (old.tolist(), (old + other).tolist())
        new += other
        assert (old.tolist(), new.tolist()) == expected
    for fixed in (w, w[:1], (w * 1).expand(2)):
        with pytest.raises(RuntimeError, match="inplace"):
            F.relu(fixed, inplace=True)


def test_a_convolution_is_shared_as_if_it_were_dense(cpu):
    device = nn.Device()
    y = F.conv2d(device.tensor(np.ones((2, 1, 2, 2))), device.tensor(-np.ones((3, 1, 1, 1))))
    first = y[0]
    F.relu(y.view(2, -1), inplace=True)
    assert y.contiguous() is y and y.sum().item() == first.sum().item() == 0


def test_a_program_changes_what_the_plain_function_does(compute_tier):
    def outcome(decorate):
        device, holder = nn.Device(compute_tier), nn.Module()
        holder.total, data, start = (device.tensor(np.ones(shape)) for shape in (2, (2, 2), 2))

        @decorate
        def step(row, carried):
            row *= 2
            holder.total += row
            for _ in td.loop(max_iterations=3):
                carried += row
                if td.sum(carried.resident()) > 10:
                    carried -= 1
            return carried * 1

        results = [step(data[k % 2], start) for k in range(3)]
        return [each.tolist() for each in (holder.total, data, start, *results)]

    assert outcome(td.program) == outcome(lambda function: function)


def test_a_loop_may_rebind_what_pytorch_would_not_change(compute_tier):
    w = nn.Device(compute_tier).tensor([1.0], requires_grad=True)

    @td.program
    def add_three(x):
        for _ in td.loop(max_iterations=3):
            x += 1
        return x

    wide = w.detach().clone().expand(2)
    assert [add_three(each).tolist() for each in (wide, wide, w.view(1))] == [[4, 4], [4, 4], [4]]
    assert (wide.tolist(), w.item()) == ([1, 1], 1)
    with pytest.raises(ValueError, match=r"read-only.*rebinds.*clone"):
        add_three(w.device.tensor([1.0, 2.0])[1:])


@pytest.mark.parametrize("path", ["argument", "captured", "loop", "branch"])
def test_a_gradient_that_a_program_adds_in_place_is_not_missed(compute_tier, path):
    w = nn.Device(compute_tier).tensor([1.0], requires_grad=True)
    totals = [w.device.tensor([0.0])]

    @td.program
    def add(given, choice):
        if path == "argument":
            given += w
        elif path == "captured":
            totals[0] += w
        elif path == "loop":
            for _ in td.loop(max_iterations=1):
                totals[0] += w
        elif choice[0] > 0:
            totals[0] += w

    for _ in range(3):
        add(totals[0].zero_() if path == "argument" else None, td.full(1, 1))
        with pytest.raises(RuntimeError, match="miss a part"):
            (totals[0] * w).backward()
        assert totals[0].item() == 1
        totals[0].zero_()


def test_a_program_that_only_stores_to_a_tensor_still_captures_it(cpu):
    w = nn.Device().tensor([1.0], requires_grad=True)
    total, seen = w.detach() * 0, []

    @td.program
    def step(x):
        nonlocal total
        total += x
        w.grad = None

    for _ in range(3):
        w.sum().backward()
        step(w.detach())
        seen.append(total * 1)
        assert w.grad is None
    assert [each.item() for each in seen] == [1, 2, 3]


def test_a_tensor_with_two_names_in_a_program_is_read_in_its_turn(compute_tier):
    def outcome(decorate):
        x, y = (nn.Device(compute_tier).tensor([1.0]) for _ in range(2))

        @decorate
        def passed_twice(a, b):
            before = b * 2
            a += 1
            return before

        @decorate
        def carried():
            alias, total = y, y * 0
            for _ in td.loop(max_iterations=2):
                before = y * 2
                alias += 1
                total = total + before
            return total

        return [each.item() for _ in range(2) for each in (passed_twice(x, x), carried())]

    assert outcome(td.program) == outcome(lambda function: function) == [2, 6, 4, 14]


def test_a_program_does_not_change_a_slice_that_overlaps_another_of_its_tensors(cpu):
    x = nn.Device().tensor([1.0, 2.0, 3.0, 4.0])

    @td.program
    def add(a, b):
        a += b

    @td.program
    def add_captured(a):
        a += x.sum()

    for call in (lambda: add(x[:2], x[1:3]), lambda: add_captured(x[:2])):
        with pytest.raises(ValueError, match=r"overlaps.*whole tensor"):
            call()
    add(x[::-2], x[::2])
    assert x.tolist() == [1, 5, 3, 5]


def test_a_parameter_of_integers_takes_no_fraction(cpu):
    count = nn.Parameter(np.int32([1]), requires_grad=False)
    with pytest.raises(RuntimeError, match="fraction"):
        count += 0.5


def test_a_change_in_a_branch_that_is_not_taken_skips_no_earlier_work(compute_tier):
    @td.program
    def maybe_add(b, choice):
        if choice[0] > 0:
            b += 1

    @td.program
    def doubled(a, b, choice):
        pending = a * 2
        maybe_add(b, choice)
        return pending

    a, b = (nn.Device(compute_tier).tensor([k]) for k in (1.0, 5.0))
    assert [doubled(a, b, td.full(1, k)).item() for k in (0, 1)] == [2, 2] and b.item() == 6


def test_a_carried_name_is_changed_in_place_only_if_it_is_no_view(cpu):
    x = nn.Device().tensor([[1.0, 2.0], [3.0, 4.0]])

    @td.program
    def starts_as_a_view(x):
        row = x[0]
        for _ in td.loop(max_iterations=2):
            row = row * 2
        row += 1
        return row

    @td.program
    def becomes_a_view(x):
        row = x[0] * 1
        for _ in td.loop(max_iterations=2):
            row = x[1]
        row += 1

    with pytest.raises(ValueError, match=r"read-only.*rebinds"):
        becomes_a_view(x)
    assert (starts_as_a_view(x).tolist(), x.tolist()) == ([5, 9], [[1, 2], [3, 4]])
