"""Each differentiable program of the NumPy corpus has the slopes of its undecorated self."""

import numpy as np
import pytest

from benchmarks.corpus import PROGRAMS
from tests.gradients.differences import check, is_real

WITH_FLOATS = [name for name, each in PROGRAMS.items() if any(map(is_real, each.arguments(each.small)))]


@pytest.mark.parametrize("name", [name for name in WITH_FLOATS if name != "dft"])
def test_a_program_has_the_slopes_of_its_python(name, cpu):
    arguments = PROGRAMS[name].arguments(PROGRAMS[name].small)
    is_single = any(getattr(each, "dtype", None) == np.float32 for each in arguments)
    check(PROGRAMS[name].function, *arguments, tolerance=2e-3 if is_single else 1e-5)
