"""An eager step with the structure of an earlier one is not recorded again, and gives the same results."""

import numpy as np
import pytest

import treadle as td
from treadle import nn
from treadle.recording import repeats
from treadle.recording.batches import Batch

STEPS = 5


@pytest.fixture
def device(compute_tier):
    repeats._repeats.clear()
    return nn.Device(compute_tier)


@pytest.fixture
def recorded(monkeypatch):
    """Has an item for each fuse scope that has been recorded and run."""
    batches, run = [], Batch.run
    monkeypatch.setattr(Batch, "run", lambda self, *args: batches.append(self) or run(self, *args))
    return batches


def train(device, optimiser, after_each=lambda: None):
    nn.manual_seed(1)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(12, 3)).to(device)
    optimiser, random = optimiser(model.parameters()), np.random.default_rng(0)
    tokens, labels = (
        device.tensor(random.integers(7, size=(60, 3))),
        device.tensor(random.integers(3, size=60)),
    )
    for step in range(1, 1 + STEPS):
        batch = slice(10 * step, 10 * step + 10)
        optimiser.zero_grad()
        (nn.functional.cross_entropy(model(tokens[batch]), labels[batch]) * (1 / step)).backward()
        optimiser.step()
        after_each()
    return [each.numpy() for each in model.parameters()]


def test_steps_with_new_offsets_and_factors_repeat_with_the_same_bits(device, recorded):
    expected = train(device, nn.optim.Adam, repeats._repeats.clear)
    counts = []
    got = train(device, nn.optim.Adam, lambda: counts.append(len(recorded)))
    assert counts[2] == counts[-1]
    assert [x.tobytes() for x in got] == [x.tobytes() for x in expected]


def test_the_sign_of_a_zero_is_a_new_number(device):
    x = device.ones(3)
    signs = [np.signbit((x * zero).numpy()[0]) for zero in (0.0, 0.0, 0.0, -0.0, 0.0)]
    assert signs == [False, False, False, True, False]


def test_scratch_arrays_start_as_zeros_each_time(device):
    for step in range(STEPS):
        x = device.tensor(np.full(4, step + 1, np.float32))
        padded = nn.functional.pad((x * 2).sum() + x, (1, 1))
        padded = nn.functional.pad(nn.cat([padded, padded])[4:8] + 1, (2, 0)) * 3
        inner = 9 * (step + 1) + 1
        assert padded.tolist() == [0, 0, 3 * inner, 3, 3, 3 * inner]


def test_a_failure_marks_only_what_depends_on_it_and_only_once(device):
    table = device.tensor(np.arange(4, dtype=np.float32))
    for row in (0, 1, 2, 9, 3):
        sound = table * 2
        looked_up = sound[device.tensor([row])] + 1
        if row == 9:
            with pytest.raises(IndexError, match="index 9"):
                looked_up.numpy()
        else:
            assert looked_up.item() == 2 * row + 1
        assert sound.tolist() == [0, 2, 4, 6]
    td.wait()


def test_a_repeat_has_the_report_of_a_recording(device):
    x, seen = device.tensor(np.ones((40, 3))), []
    for _ in range(STEPS):
        (x - x.mean(0)).exp().sum().item()
        seen.append((device.last_report.dispatches, device.last_report.groups))
    assert seen[-1] == seen[0]


def test_one_array_under_two_names_is_not_taken_for_two(device):
    a, b = device.ones(3), device.ones(3) * 2
    a.numpy(), b.numpy()
    assert [(a - other).tolist() for other in (b, b, b, a)] == [[-1] * 3] * 3 + [[0] * 3]
