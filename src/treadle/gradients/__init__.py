"""`td.grad`, `td.value_and_grad`, `td.vjp` and `td.check_grad`."""

from treadle.gradients.checks import check_grad
from treadle.gradients.functions import grad, value_and_grad, vjp

__all__ = ["check_grad", "grad", "value_and_grad", "vjp"]
