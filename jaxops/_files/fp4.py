"""NVFP4 and MXFP4 from the layout of checkpoints, with codes and scales apart, to ggml's blocks."""

import numpy as np


def ggml_blocks(
    codes: np.ndarray, scales: np.ndarray, run: int = 16, runs_in_block: int = 4
) -> np.ndarray:
    """Takes uint8 [rows, n/2] and [rows, n/run]. A last block that is not full is padded."""
    rows, missing = len(codes), -scales.shape[1] % runs_in_block
    # Checkpoints pair neighbours in a byte. ggml pairs each value with the one half a run later.
    words = np.pad(codes, [(0, 0), (0, run // 2 * missing)]).view(f"<u{run // 4}")
    early, late, low = words[:, ::2], words[:, 1::2], ~words.dtype.type(0) // 17  # 0x0F0F...
    even, odd = early & low | (late & low) << 4, early >> 4 & low | late & ~low
    paired = even.view(np.uint8) | odd.view(np.uint8).astype("<u2") << 8
    parts = [
        np.pad(scales, [(0, 0), (0, missing)]).reshape(rows, -1, runs_in_block),
        paired.view(np.uint8).reshape(rows, -1, run // 2 * runs_in_block),
    ]
    return np.concatenate(parts, axis=-1).reshape(rows, -1)
