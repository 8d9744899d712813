"""A random sample of a model's coordinates, on which inner products are unbiased."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reward_lens.probe.weights import Tensors

# A sketch takes one coordinate in 64, within these bounds.
FEWEST, MOST, ONE_IN = 2**18, 2**20, 64
# Bounds a batch's matrix of sketched scores at 1 GiB.
MOST_SCORES = 2**28

Index = Tensor | slice


class Block(NamedTuple):
    """One parameter's sampled rows and columns, which lie column by column at `place`."""

    rows: Index
    columns: Index
    place: slice


class Sketch:
    """Rows and columns drawn without replacement from each weight matrix.

    Σ_c weight_c · a_c · b_c over the sampled coordinates is unbiased for a·b over all of them.
    Vectors are kept whole, and so is everything when the parameters are few.
    """

    def __init__(self, parameters: Tensors, rollouts: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        total = max(1, sum(p.numel() for p in parameters.values()))
        share = min(total, max(FEWEST, total // ONE_IN), MOST, MOST_SCORES // rollouts) / total
        self.blocks: dict[str, Block] = {}
        self.size = 0
        weights = []
        for name, parameter in parameters.items():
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
        return self.select_each(name, tensor.detach()[None])[0].clone()

    def select_each(self, name: str, tensors: Tensor) -> Tensor:
        """The same for a stack of such tensors, with shape (tensors, coordinates)."""
        rows, columns, _ = self.blocks[name]
        stack = tensors.flatten(2) if tensors.ndim > 2 else tensors.reshape(len(tensors), 1, -1)
        return stack[:, _on(rows, stack)][:, :, _on(columns, stack)].mT.flatten(1)

    def add(self, total: Tensor, tensors: Tensors, factor: float = 1.0) -> None:
        """Add a multiple of the sketch of `tensors` to `total`, which is in host memory."""
        for name, tensor in tensors.items():
            if block := self.blocks.get(name):
                total[block.place].add_(self.select(name, tensor).to(total), alpha=factor)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.ndim >= 2 else tensor.reshape(1, -1)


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
