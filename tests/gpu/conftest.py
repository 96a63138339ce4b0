from importlib.util import find_spec

import pytest
import torch

# benchmarks/gpu_check.py is the test for a real GPU.
collect_ignore_glob = ["*"] if torch.cuda.is_available() or not find_spec("triton") else []


@pytest.fixture
def kernels():
    """Tiles and plans as on an H100, in the interpreter."""
    from tailrace.kernels.triton import TritonKernels
    from tailrace.kernels.triton.gpu import Gpu

    class InterpretedHopper(Gpu):
        def launch(self, kernel, grid, *args, **options):
            kernel[grid](*args, DEPENDENT=False, **options)

    kernels = TritonKernels(torch.device("cpu"), torch.float16)
    kernels.gpu = InterpretedHopper(generation=9, multiprocessors=132, shared_bytes=232_448)
    return kernels
