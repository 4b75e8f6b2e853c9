"""The index and the length in an `IndexError` from a Resident or a tensor."""

import numpy as np
import pytest

import treadle as td
from treadle import nn


@pytest.mark.parametrize(("dtype", "index"), [(np.int32, -4), (np.uint32, 2**32 - 1), (np.int64, 2**40)])
def test_a_scalar_that_indexes_a_resident(compute_tier, dtype, index):
    table = td.resident(np.arange(15, dtype=np.int32).reshape(5, 3))
    two, bad = (td.sum(td.resident(np.array([each], dtype))).astype(dtype) for each in (2, index))
    assert int(table[two, two]) == 8
    with pytest.raises(IndexError, match=rf"axis 1 \(index {index}, length 3\)"):
        table[two, bad].read()


def test_the_indices_and_labels_of_tensors(compute_tier):
    device = nn.Device(compute_tier)
    x, index = device.tensor(np.zeros((3, 4), np.float32)), device.tensor([1, 9, 7])
    with pytest.raises(IndexError, match="index 9, length 3"):
        nn.functional.embedding(index, x).data()
    with pytest.raises(IndexError, match="index 9, length 4"):
        nn.functional.cross_entropy(x, index).data()
