"""The GPU back end: Triton kernels, cuBLAS and CUDA graphs. On a CPU it runs in Triton's interpreter."""

from tailrace.kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
