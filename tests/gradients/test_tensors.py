"""Derived gradients in `nn` and in PyTorch, against PyTorch's own."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, f32, nn

torch = pytest.importorskip("torch")
pytest.importorskip("treadle.torch")

X, V = np.random.default_rng(0).uniform(0.3, 1.3, (2, 3, 5))


def swung(x, v, k, steps, xp=np):
    for _ in range(steps):
        v -= k * xp.sin(x)
        x += 0.1 * v
    return x, (x * v).sum()


def expected(dtype=torch.float64):
    x, v, k = inputs = [torch.tensor(each, dtype=dtype, requires_grad=True) for each in (X, V, 0.2)]
    for _ in range(20):
        v = v - k * x.sin()
        x = x + 0.1 * v
    return [each.numpy() for each in torch.autograd.grad((x * x).sum() + (x * v).sum(), inputs)]


@td.jit
def simulate(x, v, k, steps):
    return swung(x, v, k, steps)


def test_pytorch_differentiates_a_function_that_writes_its_arguments(compute_tier):
    device = "cuda" if compute_tier == "cuda" else "cpu"
    inputs = [
        torch.tensor(each, dtype=torch.float64, device=device, requires_grad=True) for each in (X, V, 0.2)
    ]
    end, energy = td.torch.function(simulate)(*inputs, steps=20)
    assert (end.shape, energy.shape, end.device) == ((3, 5), (), inputs[0].device)
    end *= 2
    ((end * end).sum() / 4 + energy).backward()
    for tensor, start, gradient in zip(inputs, (X, V, 0.2), expected(), strict=True):
        np.testing.assert_array_equal(tensor.detach().cpu(), start)
        np.testing.assert_allclose(tensor.grad.cpu(), gradient, rtol=1e-11)


def test_pytorchs_own_checker_accepts_strided_tensors_and_those_with_no_gradient(cpu):
    function, x = td.torch.function(simulate), torch.tensor(X, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: function(x.T, torch.tensor(V).T, 0.2, 3), x)
    with torch.no_grad():
        assert not function(x, x, 0.2, 3)[0].requires_grad
    with pytest.raises(RuntimeError, match="gradient of a gradient"):
        torch.autograd.grad(function(x, x, 0.2, 3)[1], x, create_graph=True)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_an_operation_with_no_backward_derives_it(is_recorded, compute_tier):
    device, operation = nn.Device(compute_tier), nn.op(simulate)
    inputs = [device.tensor(each, requires_grad=True) for each in (X, V, 0.2)]

    def step():
        end, energy = operation(*inputs, 20)
        ((end * end).sum() + energy).backward()

    (td.program(step) if is_recorded else step)()
    for tensor, start, gradient in zip(inputs, (X, V, 0.2), expected(), strict=True):
        np.testing.assert_array_equal(tensor, np.float32(start))
        np.testing.assert_allclose(tensor.grad, gradient, rtol=1e-3, atol=1e-4)


@td.kernel
def cube(x: Array[f32], out: Array[f32]):
    for i in range(len(x)):
        out[i] = x[i] ** 3


def test_an_operation_may_be_a_plain_function_that_calls_kernels(cpu):
    def forward(x):
        cube(x.ravel(), (out := td.zeros_like(x)).ravel())
        return out

    x = nn.Device("cpu").tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    nn.op(forward)(x.T)[0].sum().backward()
    assert x.grad.tolist() == [[3, 0], [27, 0]]


def test_a_program_passes_the_gradients_of_its_tensors(cpu):
    device = nn.Device("cpu")

    @td.program
    def steps(x, v, k):
        for _ in td.loop(max_iterations=20):
            v = v - k * x.sin()
            x = x + 0.1 * v
        return x, v

    @td.program
    def product(a, b):
        return (a * b).sum()

    for scale in (lambda x: x, lambda x: x * 1):
        inputs = [device.tensor(each, requires_grad=True) for each in (X, V, 0.2)]
        x, v = steps(*map(scale, inputs))
        (product(x, x) + product(x, v)).backward()
        for tensor, gradient in zip(inputs, expected(), strict=True):
            np.testing.assert_allclose(tensor.grad, gradient, rtol=1e-3, atol=1e-4)


def test_an_operation_takes_tuples_and_narrows_its_results(cpu):
    operation = nn.op(td.jit(lambda pair: (pair[0].astype(np.float64) * pair[1], np.argmax(pair[0]))))
    x = nn.Device("cpu").tensor([1.0, 3.0], requires_grad=True)
    square, best = operation((x, x))
    square.sum().backward()
    assert (x.grad.tolist(), best.item()) == ([2, 6], 1)


def test_what_a_derived_gradient_would_ignore_is_an_error(cpu):
    device, layer = nn.Device("cpu"), nn.Linear(2, 1)

    def through(change):
        @td.program
        def total(x):
            return td.sum(change(device.tensor(x)).resident())

        return total

    for change in (lambda t: t * t.detach(), nn.no_grad()(lambda t: t * t), nn.op(td.copy, lambda g, x: g)):
        with pytest.raises(td.CompileError, match="whose gradient is derived"):
            td.grad(through(change))(np.float32([1, 2]))
    with pytest.raises(RuntimeError, match="captures a tensor that requires a gradient"):
        nn.op(through(layer))(device.ones(2))
