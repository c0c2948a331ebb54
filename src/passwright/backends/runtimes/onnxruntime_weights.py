"""Rounding weights for the CPU's kernels: in a rotated basis, and with a bound on each pair of neighbours.

An input that is quantised with one scale loses its levels to its largest channel. A rotation spreads that channel over
many, and the weights undo it exactly, as x·W = (x·R)·(Rᵀ·W) for an orthogonal R (Ashkboos et al., "QuaRot", 2024).
"""

from dataclasses import dataclass

import numpy as np

from passwright.onnx.precision.integers.rounding import Rounded, rounded, scales_for


def rotation(size: int) -> np.ndarray:
    """A Hadamard matrix whose rows have random signs, scaled to be orthogonal. The size is a power of two.

    Without the signs, what all channels have in common would end up in a single one.
    """
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))  # NumPy keeps this generator's numbers for good
    return np.asarray(signs * matrix / np.sqrt(size), np.float32)


@dataclass(frozen=True)
class KernelRounding:
    """Rounds the weight of a MatMul or a Gemm, with one scale for each channel of the result."""

    largest: int
    in_pairs: bool
    """Whether the sum of each pair of neighbours stays within `largest` too."""
    rotated: int
    """The size of the blocks in which the kernel rotates its centred input, or 0."""

    def __call__(self, matrices: np.ndarray, rows: np.ndarray | None, has_bias: bool) -> Rounded:
        if not self.rotated:
            return self._rounded(matrices, rows, has_bias)
        if rows is None:
            return self._rounded(self._rotate(matrices), None, has_bias=False)
        # A centred input has no mean error left for a bias to take up.
        centre = rows[0].mean(0)
        result = self._rounded(self._rotate(matrices), self._rotate(rows - centre), has_bias=False)
        return result._replace(centre=centre, at_centre=matrices[0] @ centre)

    def _rotate(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(vectors.reshape(-1, self.rotated) @ rotation(self.rotated)).reshape(vectors.shape)

    def _rounded(self, matrices: np.ndarray, rows: np.ndarray | None, has_bias: bool) -> Rounded:
        bounded = matrices
        if self.in_pairs:
            bounded = np.concatenate([matrices, matrices[..., :-1:2] + matrices[..., 1::2]], axis=-1)
        scales = scales_for(bounded, self.largest, 0)
        return rounded(matrices, scales, self.largest, rows, has_bias=has_bias, in_pairs=self.in_pairs)
