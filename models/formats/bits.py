"""Takes small integers out of bytes. NumPy lets go of the GIL, so threads can share a matrix."""

import numpy as np


def unpack(data: np.ndarray, bits: int, run: int = 1) -> np.ndarray:
    """A byte for each number, [..., bytes * 8 / bits], from the lowest bits up.

    Every `run` bytes hold a run of numbers in their lowest bits, the next run in the bits above, and so on.
    """
    data = np.ascontiguousarray(data).view(np.uint8)
    if 8 % bits:  # numbers straddle bytes
        digits = np.unpackbits(data, axis=-1, bitorder="little")
        digits = digits[..., : digits.shape[-1] // bits * bits].reshape(*data.shape[:-1], -1, bits)
        return sum((digits[..., place] << place for place in range(1, bits)), digits[..., 0])
    # Whole words are shifted, and whole runs moved, since NumPy is slow over short rows.
    word = np.dtype(np.uint64 if data.size % 8 == 0 else np.uint8)
    words, mask = data.reshape(-1).view(word), np.full(word.itemsize, 2**bits - 1, np.uint8).view(word)[0]
    runs = np.empty((data.size // run, 8 // bits), f"V{run}")
    for place in range(8 // bits):
        runs[:, place] = (words >> place * bits & mask).view(runs.dtype)
    return runs.view(np.uint8).reshape(*data.shape[:-1], -1)
