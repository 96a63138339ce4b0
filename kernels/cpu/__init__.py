"""Threaded, vectorised kernels in Numba. A row's result never depends on the rows beside it."""

from tailrace.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
