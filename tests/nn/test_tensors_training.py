"""Training: the same bits on every tier, recorded steps, modules and their files."""

import copy
import gc
import json
import pickle

import numpy as np
import pytest

import treadle as td
from tests.conftest import require
from tests.tensor_cases import spread
from treadle import nn
from treadle.nn import functional as F

IMAGES, LABELS = spread(6, 1, 4, 4), np.array([0, 2, 1, 1, 0, 2])


class Trainer:
    def __init__(self, tier, *layers, optimiser=nn.optim.Adam):
        self.device = nn.Device(tier)
        self.model = nn.Sequential(*layers).to(self.device)
        self.optimiser = optimiser(self.model.parameters(), lr=0.05)
        self.batch = self.device.tensor(IMAGES), self.device.tensor(LABELS)

    def step(self, x, labels):
        self.optimiser.zero_grad()
        loss = F.cross_entropy(self.model(x), labels)
        loss.backward()
        self.optimiser.step()
        return loss

    def bits(self):
        return [each.data().tobytes() for each in self.model.parameters()]


def small(tier, **options):
    nn.manual_seed(1)
    return Trainer(tier, nn.Flatten(), nn.Dropout(0.25), nn.Linear(16, 3), **options)


def recorded(trainer):
    @td.program
    def step(x, labels):
        return trainer.step(x, labels)

    return step


def trained_bits(tier):
    nn.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.LayerNorm(8)
    trainer = Trainer(tier, *layers, nn.Dropout(0.2), nn.Linear(8, 3))
    losses = [trainer.step(*trainer.batch).item() for _ in range(6)]
    assert losses[-1] < losses[0]
    return losses, trainer.bits()


@pytest.mark.parametrize("gpu", ["webgpu", "webgl2"])
def test_training_gives_the_same_bits_on_every_tier(gpu):
    require(gpu)
    assert trained_bits(gpu) == trained_bits("cpu")


def test_a_recorded_step_gives_the_eager_bits_under_a_schedule(compute_tier):
    eager, replayed = small(compute_tier), small(compute_tier)
    step = recorded(replayed)
    for _ in range(4):
        assert step(*replayed.batch).item() == eager.step(*eager.batch).item()
        for each in (eager, replayed):
            each.optimiser.param_groups[0]["lr"] *= 0.5
    assert replayed.bits() == eager.bits()
    np.testing.assert_array_equal(replayed.model[2].weight.grad, eager.model[2].weight.grad)


def test_a_replay_builds_no_graph_and_reads_nothing_and_memory_stays_flat(compute_tier, monkeypatch):
    trainer = small(compute_tier)
    step = recorded(trainer)
    loss = step(*trainer.batch)
    gc.collect()
    before = td.memory()
    monkeypatch.setattr(nn.Tensor, "_call", None)
    with td.trace() as report:
        for _ in range(10_000 if compute_tier == "cpu" else 20):
            loss = step(*trainer.batch)
    assert (report.tier, report.uploads, report.readbacks) == (compute_tier, 0, 0)
    assert td.memory() == before
    assert np.isfinite(loss.item())


def test_eager_steps_read_nothing_and_leave_memory_flat(tier):
    trainer = small(tier, optimiser=nn.optim.SGD)
    total = trainer.step(*trainer.batch).detach() + trainer.step(*trainer.batch).detach()
    total = total + trainer.step(*trainer.batch).detach()
    gc.collect()
    before = td.memory()
    with td.trace() as report:
        for _ in range(5):
            total = total + trainer.step(*trainer.batch).detach()
    assert report.readbacks == 0 or tier == "webgl2"
    assert td.memory().bytes <= before.bytes * 1.1


def test_many_steps_may_be_one_loop_on_the_device(cpu):
    eager, looped = small("cpu"), small("cpu")

    @td.program
    def train(x, labels):
        total = looped.device.tensor(0.0)
        for _ in td.loop(max_iterations=3):
            total = total + looped.step(x, labels).detach()
        return total

    assert train(*looped.batch).item() == sum(eager.step(*eager.batch).detach() for _ in range(3)).item()
    assert looped.bits() == eager.bits()


def test_a_program_runs_on_its_tensors_tier(webgpu):
    x = nn.Device("cpu").tensor([1.0, 2.0])

    @td.program
    def doubled():
        return x * 2

    with td.using(prefer=["webgpu", "cpu"]), td.trace() as report:
        assert doubled().tolist() == [2, 4]
    assert report.tier == "cpu"


def test_dropout_differs_from_replay_to_replay_and_stops_for_evaluation(compute_tier):
    device, layer = nn.Device(compute_tier), nn.Dropout(0.25)

    @td.program
    def dropped(values):
        return layer(device.tensor(values))

    ones = td.full(4000, 1.0)
    first, second = dropped(ones).data(), dropped(ones).data()
    assert set(first) == {0, np.float32(4 / 3)}
    assert 0.22 < (first == 0).mean() < 0.28 and 0.04 < (first + second == 0).mean() < 0.085
    layer.eval()
    assert (dropped(ones).data() == 1).all()


def test_gradients_add_up_across_replays_and_a_step_may_be_recorded_alone(cpu):
    w = nn.Device().tensor([1.0, 2.0], requires_grad=True)
    optimiser = nn.optim.SGD([w], lr=0.5)

    @td.program
    def differentiate(w, scale: float):
        (w * scale).sum().backward()

    @td.program
    def update():
        optimiser.step()

    for _ in range(2):
        optimiser.zero_grad()
        differentiate(w, 1.0)
        differentiate(w, 2.0)
        w.sum().backward()
        earlier = w + w.grad
        update()
    assert (w.tolist(), earlier.tolist()) == ([-3, -2], [3, 4])


def test_what_is_pending_sees_the_weights_from_before_a_change(cpu):
    trainer = small("cpu")
    weight, step = trainer.model[2].weight, recorded(trainer)
    zeros = {name: np.zeros(each.shape) for name, each in trainer.model.state_dict().items()}
    changes = (trainer.step, step, step, lambda *_: trainer.model.load_state_dict(zeros))
    for change in changes:
        old, view, pending = weight.data(), weight.T, weight.T * 2
        view.data()
        change(*trainer.batch)
        np.testing.assert_array_equal(pending, 2 * old.T)
        np.testing.assert_array_equal(view, weight.data().T)
        assert (weight.data() != old).any()


def test_updates_by_hand(cpu):
    w = same = nn.Device().tensor([4.0], requires_grad=True)
    for _ in range(2):
        stale = w * w
        (w * w).backward()
        with nn.no_grad():
            w -= 0.25 * w.grad
        w.grad.zero_()
    assert w is same and w.item() == 1
    with pytest.raises(RuntimeError, match="changed in place"):
        stale.backward()
    with pytest.raises(RuntimeError, match="no_grad"):
        w += 1


class Tied(nn.Module):
    def __init__(self):
        self.blocks = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2, bias=False)])
        self.blocks[1].weight = self.blocks[0].weight
        self.gain = nn.Parameter([2.0], requires_grad=False)
        self.more = [nn.Embedding(3, 2)]

    def forward(self, index):
        return self.blocks[1](self.blocks[0](self.more[0](index))) * self.gain


def test_a_module_names_saves_and_copies_its_parameters(cpu, tmp_path):
    model, other, index = Tied(), Tied(), nn.Device().tensor([2, 0])
    names = ["gain", "blocks.0.weight", "blocks.0.bias", "blocks.1.weight", "more.0.weight"]
    assert list(model.state_dict()) == names and len(list(model.parameters())) == 4
    nn.save(model.state_dict(), tmp_path / "a.safetensors")
    other.load_state_dict(nn.load(tmp_path / "a.safetensors"))
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.to(index.device)(index), model(index))
        assert twin.blocks[0].weight is twin.blocks[1].weight is not model.blocks[0].weight


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"bias": np.ones(3)}, r"`bias` has the shape \(3,\) instead of \(2,\)"),
        ({"bias": None}, "`bias` is missing"),
        ({"bias": "text"}, "`bias` cannot be converted"),
        ({"extra": np.ones(1)}, "`extra` is not one"),
    ],
)
def test_a_state_that_does_not_fit_names_the_key_and_changes_nothing(change, complaint):
    layer = nn.Linear(2, 2)
    before = layer.weight.data()
    state = {"weight": np.ones((2, 2)), "bias": np.ones(2)} | change
    with pytest.raises(ValueError, match=complaint):
        layer.load_state_dict({key: each for key, each in state.items() if each is not None})
    np.testing.assert_array_equal(layer.weight, before)


def file_with(entry, data=bytes(8)):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}).encode()
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"", "header"),
        (file_with({})[:20], "header"),
        (file_with({}).replace(b"{", b"["), "JSON"),
        (file_with({}, bytes(7)), "`w` is cut short"),
        (file_with({}, bytes(9)), "1 bytes follow"),
        (file_with({"shape": [2**40, 2**40]}), "`w` has 8 bytes"),
        (file_with({"shape": [-1, -2]}), "`w` has 8 bytes"),
        (file_with({"dtype": "F33"}), "`w` has the type"),
        (file_with({"dtype": "F8_E5M2", "shape": [8]}, bytes(7)), "`w` is cut short"),
        (b"PK\3\4" + bytes(range(1, 99)), "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (file_with({"data_offsets": [-4, 4]}), "`w` starts"),
        (file_with({"data_offsets": None}), "`w` lacks"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_file_is_explained(contents, complaint, tmp_path):
    (tmp_path / "a").write_bytes(contents)
    with pytest.raises(ValueError, match=f"not a sound safetensors file: .*{complaint}"):
        nn.load(tmp_path / "a")


@pytest.mark.parametrize(
    ("entry", "data", "complaint"),
    [
        ({"dtype": "I64", "shape": []}, np.int64(2**40), "int64 1099511627776 does not fit i32"),
        ({"dtype": "I64", "shape": [1]}, np.int64(-(2**63)), "int64 -9223372036854775808 does not fit i32"),
        ({"dtype": "U32"}, np.uint32([1, 2**31]), "uint32 2147483648 does not fit i32"),
        ({"dtype": "F64", "shape": [1]}, np.float64(-1e300), r"float64 -1e\+300 does not fit f32"),
        ({"dtype": "F8_E5M2", "shape": [8]}, np.int64(0), "the type F8_E5M2"),
        ({"dtype": "C64", "shape": [1]}, np.complex64(1j), "the type C64"),
    ],
)
def test_a_sound_file_that_tensors_cannot_hold_is_not_called_damaged(entry, data, complaint, tmp_path):
    (tmp_path / "a").write_bytes(file_with(entry, data.tobytes()))
    with pytest.raises(ValueError, match=f"holds an array that tensors cannot: `w` .*{complaint}"):
        nn.load(tmp_path / "a")


def test_a_failed_save_keeps_the_older_file(tmp_path):
    nn.save({"w": np.ones(2)}, tmp_path / "a")
    with pytest.raises(TypeError, match="`w`"):
        nn.save({"w": "text"}, tmp_path / "a")
    assert nn.load(tmp_path / "a")["w"].tolist() == [1, 1]
    assert [each.name for each in tmp_path.iterdir()] == ["a"]


def test_a_saved_model_takes_and_gives_arrays(compute_tier, tmp_path):
    device = nn.Device(compute_tier)
    model = nn.Linear(2, 3).to(device)

    @td.program
    def predict(x):
        return (scores := model(x)).T, scores.sum()

    values = np.float32([[1, 2], [3, 5]])
    predict.plan(model.weight.detach()[:2].T).save(path := tmp_path / "model.trdl")
    expected = [each.data() for each in predict(device.tensor(values))]
    for given in (values, device.tensor(values.T).T):
        scores, total = td.load(path)(given)
        assert np.array_equal(scores, expected[0]) and np.array_equal(total, [expected[1]])


@pytest.mark.parametrize("kind", [nn.optim.Adam, nn.optim.AdamW])
def test_an_optimiser_that_the_first_release_pickled_goes_on(cpu, kind):
    def step(optimiser):
        (weight,) = optimiser.param_groups[0]["params"]
        optimiser.zero_grad()
        (weight * weight).sum().backward()
        optimiser.step()
        return weight.tolist()

    step(optimiser := kind([nn.Parameter([1.0, -2.0])], lr=0.1))
    # Give a copy the attributes that it had in that release.
    state = vars(old := copy.deepcopy(optimiser))
    state["param_groups"], (group,) = state.pop("_options"), state["_groups"]
    del state["_is_inspected"], group._sent, group.options["maximize"]
    del group.options["decoupled_weight_decay"]
    group.steps = td.resident(group.steps.read()[::2])
    assert step(pickle.loads(pickle.dumps(old))) == step(optimiser)


@pytest.mark.parametrize(
    "make",
    [lambda x: nn.optim.AdamW(x, lr=0.013, betas=(0.83, 0.991)), lambda x: nn.optim.SGD(x, 0.03, 0.9, 0.2)],
)
def test_training_that_is_resumed_from_files_gives_the_same_bits(make, tmp_path):
    nn.manual_seed(3)
    device = nn.Device()
    x = device.randn(4, 2, 3, 3)
    models = [nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.SiLU()).to(device) for _ in range(2)]

    def train(model, optimiser):
        for _ in range(2):
            optimiser.zero_grad()
            (model(x) - nn.ones(2)).square().mean().backward()
            optimiser.step()

    train(models[0], first := make(models[0].parameters()))
    second = type(first)(models[1].parameters())
    for old, new in (models, (first, second)):
        nn.save(old.state_dict(), tmp_path / "state")
        new.load_state_dict(nn.load(tmp_path / "state"))
    train(models[0], first), train(models[1], second)
    for name, value in models[0].state_dict().items():
        np.testing.assert_array_equal(models[1].state_dict()[name], value)
    with pytest.raises(ValueError, match="groups of"):
        nn.optim.SGD([nn.zeros(2, requires_grad=True)]).load_state_dict(first.state_dict())


def test_randn_is_normal_and_follows_the_seed():
    nn.manual_seed(1)
    first, second = nn.randn(100, 200), nn.randn((100, 200))
    second, first = second.numpy(), first.numpy()
    nn.manual_seed(1)
    assert np.array_equal(nn.randn(100, 200), first) and not np.array_equal(first, second)
    assert abs(first.mean()) < 0.03 and abs(first.std() - 1) < 0.03
