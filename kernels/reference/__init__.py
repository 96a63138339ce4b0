"""Plain torch in float32: the oracle for the other back ends, and the path for other devices."""

from tailrace.kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
