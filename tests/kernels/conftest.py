import pytest
import torch

from tailrace.kernels.reference import ReferenceKernels
from tests.kernels.backends import kernels_for
from tests.kernels.operands import CPU


@pytest.fixture(params=["cpu", "triton"])
def both(request):
    """Gives what `operation(kernels)` returns on the back end under test, and on the reference."""
    torch.manual_seed(0)
    return lambda operation, dtype=torch.float32: (
        operation(kernels_for(request.param, dtype)),
        operation(ReferenceKernels(CPU, dtype)),
    )
