"""Arrays of other libraries, in and out. PyTorch and JAX are tested where they are installed."""

import array
import mmap

import numpy as np
import pytest

import treadle as td
from tests.samples import add_2d, placed, ramp, same, saxpy, shift, total


def test_a_buffer_goes_wherever_an_array_does(compute_tier):
    @td.program
    def step(x):
        shift(x, 1.0)

    values = array.array("f", [3, 1, 2])
    same(td.resident(values), np.float32([3, 1, 2]))
    same(td.sort_by(values), np.float32([1, 2, 3]))
    assert td.sum(b"\x01\xff") == 256
    step(values)
    assert values.tolist() == [4, 2, 3]


def test_a_program_sees_the_present_contents_of_buffers_inside_its_arguments(compute_tier):
    @td.program
    def both(pair):
        return total(pair[0]) + total(pair[1])

    values = array.array("f", [1, 2])
    assert both((values, values)) == 6
    values[0] = 8
    assert both((values, values)) == both.py_func((values, values)) == 20


def test_shared_memory_is_written_in_place_and_can_be_closed_afterwards(tier):
    with mmap.mmap(-1, 16) as memory, memoryview(memory) as view, view.cast("f") as floats:
        for _ in range(2):
            shift(floats, 1.5)
        assert floats.tolist() == [3] * 4


def test_pytorch(compute_tier):
    torch = pytest.importorskip("torch")
    grid = torch.zeros(3, 2)
    add_2d(torch.arange(6.0).reshape(2, 3), grid.T)
    assert grid.tolist() == [[0, 3], [1, 4], [2, 5]]
    same(td.resident(grid), grid.numpy())
    assert torch.from_dlpack(placed(ramp(3))).tolist() == [0, 1, 2]
    for refused in (torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.bfloat16)):
        with pytest.raises(TypeError):
            total(refused)


def test_a_lazily_negated_tensor_has_its_own_sign(tier):
    torch = pytest.importorskip("torch")
    z = torch.tensor([1 + 2j, 3 - 8j])
    negated, expected = z.conj().imag, np.float32([-2, 8])
    assert negated.is_neg()
    for _ in range(2):
        saxpy(1.0, negated, out := np.zeros(2, np.float32))
        same(out, expected)
        saxpy(1.0, z.imag, out)
        assert not out.any()
    same(td.resident(negated), expected)
    same(td.reference.sort_by(negated), expected)
    with pytest.raises(TypeError, match="read-only"):
        shift(negated, 1.0)
    assert z.tolist() == [1 + 2j, 3 - 8j]
    assert td.sum(negated) == td.program(summed)(negated) == 6


def summed(x):
    return total(x)


@pytest.mark.parametrize(("device", "is_on_host"), [(3, True), (11, True), (2, False), (13, False)])
def test_pinned_memory_is_the_hosts(tier, device, is_on_host):
    """PyTorch calls a pinned CPU tensor's device `kDLCUDAHost`. Managed memory may be in use on a GPU."""
    tensor = OnlyDLPack(values := ramp(3))
    tensor.__dlpack_device__ = lambda: (device, 0)
    if is_on_host:
        shift(tensor, 1.0)
        same(values, ramp(3) + 1)
    else:
        with pytest.raises(TypeError, match="copy it to the CPU"):
            shift(tensor, 1.0)


def test_jax(compute_tier, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    jnp = pytest.importorskip("jax.numpy")
    values = jnp.arange(4.0)
    saxpy(2.0, values, out := ramp(4))
    same(out, 3 * ramp(4))
    same(jnp.from_dlpack(placed(ramp(3))), ramp(3))
    with pytest.raises(TypeError, match="read-only"):
        shift(values, 1.0)
    same(values, ramp(4))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_reference_takes_the_same_arrays():
    assert td.reference.sum(b"\x01\xff") == 256
    values, index = OnlyDLPack(ramp(3)), OnlyDLPack(np.int32([2, 0, 0]))
    same(td.reference.take(values, index), np.float32([2, 0, 0]))
    td.reference.scatter_add(OnlyDLPack(out := ramp(3)), index, values)
    same(out, np.float32([3, 1, 2]))


def test_numpys_functions_of_one_array_read_a_resident():
    values = td.resident(ramp(4))
    assert (np.sum(values), np.max(values), np.isfinite(values).all()) == (6, 3, True)
    assert np.min(td.compact(values, lambda v: v > 1.0)) == 2
    for misuse in (lambda: ramp(4) * values, lambda: np.negative(ramp(4), out=values)):
        with pytest.raises(TypeError, match=r"call read\(\) first"):
            misuse()


@pytest.mark.parametrize("function", [total, td.sum])
def test_what_is_nearly_an_array_gets_its_own_remedy(function):
    from treadle import nn

    with pytest.raises(TypeError, match=r"a Tensor; pass its resident\(\)"):
        function(nn.Device("cpu").tensor([1.0]))
    with pytest.raises(TypeError, match="map_blocks"):
        function(pytest.importorskip("dask.array").ones(3))
