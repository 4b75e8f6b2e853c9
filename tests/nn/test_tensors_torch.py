"""Values, gradients, optimisers and files against PyTorch, which the `oracles` extra installs."""

from types import SimpleNamespace

import numpy as np
import pytest

import treadle as td
from tests.tensor_cases import CASES, spread, weights_for, with_gradients
from treadle import nn

torch = pytest.importorskip("torch")

THEIRS = SimpleNamespace(
    **vars(torch.nn.functional) | {"cat": torch.cat, "stack": torch.stack, "where": torch.where}
)


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy()
    assert (np.shape(ours), np.asarray(ours).dtype.kind) == (theirs.shape, theirs.dtype.kind)
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6 * np.abs(theirs).max(initial=1))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    case = CASES[name]
    tensors = [torch.tensor(each, requires_grad=each.dtype == np.float32) for each in case.inputs]
    expected = case.function(THEIRS, *tensors)
    if expected.requires_grad:
        expected.backward(torch.tensor(weights_for(expected)))
    result, gradients = with_gradients(nn.Device(), case)
    assert_close(result, expected)
    for ours, theirs in zip(gradients, tensors, strict=True):
        assert (ours is None) == (theirs.grad is None)
        if ours is not None:
            assert_close(ours, theirs.grad)


def network(library):
    return library.Sequential(
        library.Conv2d(2, 3, 3, padding="same"),
        library.GELU(),
        library.MaxPool2d(2),
        library.Flatten(),
        library.Sequential(library.LayerNorm(12), library.Linear(12, 4)),
    )


@pytest.mark.parametrize(
    ("optimiser", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.0, 0.9)}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
)
def test_training_follows_pytorch(optimiser, options):
    torch.manual_seed(0)
    device, theirs = nn.Device(), network(torch.nn)
    ours = network(nn).to(device)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    for model, library, optim, tensor in (
        (ours, nn, nn.optim, device.tensor),
        (theirs, torch.nn, torch.optim, torch.tensor),
    ):
        updater = getattr(optim, optimiser)(model.parameters(), lr=0.02, **options)
        for step in range(5):
            updater.zero_grad()
            library.CrossEntropyLoss()(model(tensor(spread(3, 2, 4, 5))), tensor([0, 3, 1])).backward()
            if step < 2:
                model[0].bias.grad = None
            updater.step()
            updater.param_groups[0]["lr"] *= 0.8
    for name, parameter in theirs.state_dict().items():
        assert_close(ours.state_dict()[name].data(), parameter)


def test_files_pass_both_ways_through_the_safetensors_library(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    kinds = (
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.float64,
        torch.int64,
        torch.uint8,
        torch.bool,
    )
    state = {str(kind): torch.arange(6).reshape(2, 3).to(kind) for kind in kinds}
    state |= {"one": torch.tensor(2.5), "none": torch.zeros(0, 2)}
    files.save_file(state, tmp_path / "theirs", {"format": "pt"})
    nn.save(nn.load(tmp_path / "theirs"), tmp_path / "ours")
    back = files.load_file(tmp_path / "ours")
    assert {key: each.tolist() for key, each in back.items()} == {
        key: each.tolist() for key, each in state.items()
    }


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_trains_and_tracks_as_in_pytorch(momentum):
    device, theirs = nn.Device(), torch.nn.BatchNorm2d(2, momentum=momentum)
    ours = nn.BatchNorm2d(2, momentum=momentum).to(device)

    @td.program
    def step(x):
        (ours(x) * x).sum().backward()

    for x in (spread(3, 2, 4, 5) * scale + scale for scale in (1, 2, 3)):
        step(device.tensor(x))
        (theirs(torch.tensor(x)) * torch.tensor(x)).sum().backward()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_parameters()] == ["weight", "bias"]
    for name, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[name].numpy(), value)
    assert_close(ours.weight.grad, theirs.weight.grad)
    assert_close(ours.eval()(device.tensor(x)), theirs.eval()(torch.tensor(x)))


def test_an_optimiser_takes_the_state_of_pytorchs():
    theirs, ours = torch.ones(3, requires_grad=True), nn.ones(3, requires_grad=True)
    first, second = torch.optim.Adam([theirs], lr=0.3), nn.optim.Adam([ours])
    for parameter, optimiser in [(theirs, first)] * 3 + [(ours, second)]:
        optimiser.zero_grad()
        (parameter * parameter).sum().backward()
        optimiser.step()
        if parameter is theirs and first.state[theirs]["step"] == 2:
            second.load_state_dict(first.state_dict())
            ours.data = theirs.detach().numpy()
    assert_close(ours, theirs)
