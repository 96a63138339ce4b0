"""MXFP4: 32 four-bit floats under one power of two."""

import numpy as np
import torch

from tailrace.kernels.interface.packed import Packed, Scales

GROUP = 32
BITS = 4 + 8 / GROUP
DOUBLED_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
HALVED_SCALES = torch.exp2(torch.arange(256).double() - 128).bfloat16().view(torch.int16).numpy()


def mxfp4(codes: np.ndarray, exponents: np.ndarray) -> Packed:
    scales = torch.from_numpy(HALVED_SCALES[exponents]).view(torch.bfloat16)
    return Packed(torch.from_numpy(codes), 4, GROUP, Scales(scales), table=DOUBLED_VALUES)
