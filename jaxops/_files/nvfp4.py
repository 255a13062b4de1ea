"""NVFP4 from NVIDIA's layout, with codes and scales apart, to ggml's blocks."""

import numpy as np


def ggml_blocks(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Takes uint8 [rows, n/2] and [rows, n/16]. A last block of under 64 values is padded."""
    rows, missing = len(codes), -scales.shape[1] % 4
    # NVIDIA pairs neighbours in a byte. ggml pairs each of eight values with the one eight later.
    words = np.pad(codes, [(0, 0), (0, 8 * missing)]).view("<u4")
    early, late, low = words[:, ::2], words[:, 1::2], np.uint32(0x0F0F0F0F)
    even, odd = early & low | (late & low) << 4, early >> 4 & low | late & ~low
    paired = even.view(np.uint8) | odd.view(np.uint8).astype("<u2") << 8
    parts = [
        np.pad(scales, [(0, 0), (0, missing)]).reshape(rows, -1, 4),
        paired.view(np.uint8).reshape(rows, -1, 32),
    ]
    return np.concatenate(parts, axis=-1).reshape(rows, -1)
