from importlib.util import find_spec

import pytest
import torch

from tests.kernels.backends import triton_kernels

collect_ignore_glob = [] if find_spec("triton") else ["*"]


@pytest.fixture
def kernels():
    """On the card, or else in the interpreter with the tiles and plans of an H100."""
    from tailrace.kernels.triton.gpu import Gpu

    class InterpretedHopper(Gpu):
        def launch(self, kernel, grid, *args, **options):
            kernel[grid](*args, DEPENDENT=False, **options)

    kernels = triton_kernels(torch.float16)
    if not torch.cuda.is_available():
        kernels.gpu = InterpretedHopper(generation=9, multiprocessors=132, shared_bytes=232_448)
    return kernels
