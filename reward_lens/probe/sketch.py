"""A random sample of a model's coordinates, on which inner products are unbiased."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reward_lens.probe.weights import Tensors

COORDINATES = 2**20
# Bounds a batch's matrix of sketched scores at 1 GiB.
MOST_SCORES = 2**28

Index = Tensor | slice


class Block(NamedTuple):
    """One parameter's sampled rows and columns, and their place in the flat sketch."""

    rows: Index
    columns: Index
    place: slice


class Sketch:
    """Rows and columns drawn without replacement from each weight matrix.

    Σ_c weight_c · a_c · b_c over the sampled coordinates is unbiased for a·b over all of them.
    Vectors are kept whole, and so is everything when the parameters are few. A parameter with more
    than two dimensions has no score and is left out.
    """

    def __init__(self, parameters: Tensors, rollouts: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        covered = {name: p for name, p in parameters.items() if p.ndim <= 2}
        size = min(COORDINATES, MOST_SCORES // rollouts)
        share = min(1.0, size / max(1, sum(p.numel() for p in covered.values())))
        self.blocks: dict[str, Block] = {}
        self.size = 0
        weights = []
        for name, parameter in covered.items():
            height, width = _matrix(parameter).shape
            rows, columns = _sample_shape(height, width, share) if height > 1 else (1, width)
            self.blocks[name] = Block(
                _draw(rng, height, rows, parameter.device),
                _draw(rng, width, columns, parameter.device),
                slice(self.size, self.size + rows * columns),
            )
            self.size += rows * columns
            weights.append(np.full(rows * columns, height * width / (rows * columns), np.float32))
        self.weight = torch.from_numpy(np.concatenate(weights))

    def select(self, name: str, tensor: Tensor) -> Tensor:
        """The sampled coordinates of a tensor shaped like the parameter `name`, as a flat copy."""
        rows, columns, _ = self.blocks[name]
        matrix = _matrix(tensor.detach())
        return matrix[_on(rows, matrix)][:, _on(columns, matrix)].flatten().clone()

    def flatten(self, tensors: Tensors) -> Tensor:
        """The sketch of `tensors`, in host memory. A missing tensor counts as zero."""
        flat = torch.zeros(self.size)
        for name, block in self.blocks.items():
            if name in tensors:
                flat[block.place] = self.select(name, tensors[name])
        return flat


def _matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(1, -1)


def _on(index: Index, tensor: Tensor) -> Index:
    return index if isinstance(index, slice) else index.to(tensor.device)


def _sample_shape(height: int, width: int, share: float) -> tuple[int, int]:
    # In a table over the vocabulary a few rows hold most of the score, so every row is kept.
    rows = height if height > 16 * width else math.ceil(height * math.sqrt(share))
    return rows, min(width, math.ceil(share * height * width / rows))


def _draw(rng: np.random.Generator, total: int, count: int, device: torch.device) -> Index:
    if count == total:
        return slice(None)
    return torch.from_numpy(np.sort(rng.choice(total, count, replace=False))).to(device)
