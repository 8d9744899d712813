"""A random sample of a model's coordinates, on which inner products are unbiased."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reward_lens.probe import shards
from reward_lens.probe.weights import Tensors

# A sketch has a coordinate for each 256 of the model's, frozen ones too, within these bounds.
FEWEST, MOST, ONE_IN = 2**18, 2**20, 256
# Bounds a batch's matrix of sketched scores at 512 MiB.
MOST_SCORES = 2**27
SHORTEST_SIDE = 16  # so that an adapter keeps all of its rank

Index = tuple[slice, ...]


class Block(NamedTuple):
    """One parameter's sampled coordinates, which lie in order at `place`."""

    index_of: Index
    shape: tuple[int, ...]
    place: slice
    # Those that this rank holds: where they lie in its shard, and where in the block.
    source: Index
    target: Index

    @property
    def rows(self) -> slice:
        return self.index_of[-2]

    @property
    def columns(self) -> slice:
        return self.index_of[-1]


def sketch_size(parameters: int, rollouts: int) -> int:
    """For a model with this many parameters, and this many rollouts' scores held at once."""
    return min(max(FEWEST, parameters // ONE_IN), MOST, MOST_SCORES // rollouts)


class Sketch:
    """Every k-th row and column of each weight matrix, from a random start.

    Σ_c weight_c · a_c · b_c over the sampled coordinates is unbiased for a·b over all of them.
    Vectors are kept whole, and so is everything when the parameters are few. A sample of this
    kind is a view, so it takes no index tensors. All that it gives stays on the model's device.

    Args:
        keeps_tables: Keep every row of a table over the vocabulary, where a few rows hold most of
            the score. That takes all of the head's logits.
    """

    def __init__(
        self, parameters: Tensors, size: int, seed: int, keeps_tables: bool = False
    ) -> None:
        rng = np.random.default_rng(seed)
        total = sum(p.numel() for p in parameters.values())
        self.device = next(iter(parameters.values())).device
        self.blocks: dict[str, Block] = {}
        self.size, weights = 0, []
        for name, parameter in parameters.items():
            strides = _strides(parameter.shape, total / size, keeps_tables)
            index = tuple(slice(int(rng.integers(k)) if k > 1 else 0, None, k) for k in strides)
            block = self.blocks[name] = _block(parameter, index, self.size)
            self.size = block.place.stop
            weights.append(float(math.prod(strides)))
        self.share = self.size / total
        counts = [math.prod(block.shape) for block in self.blocks.values()]
        self.weight = torch.tensor(weights, device=self.device).repeat_interleave(
            torch.tensor(counts, device=self.device), output_size=self.size
        )

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros(*leading, self.size, device=self.device)

    def held(self, name: str, tensor: Tensor) -> Tensor:
        """A view of this rank's sampled coordinates in a tensor like the parameter `name`."""
        return shards.local(tensor)[self.blocks[name].source]

    def slot(self, name: str, sketched: Tensor) -> Tensor:
        """A view of where those lie in a sketched vector."""
        block = self.blocks[name]
        return sketched[block.place].view(block.shape)[block.target]

    def take(self, tensors: Tensors) -> Tensor:
        """The sketch of these tensors, with zeros for what is absent or on another rank."""
        sketched = self.zeros()
        for name, tensor in tensors.items():
            self.slot(name, sketched).copy_(self.held(name, tensor))
        return sketched


def _strides(shape: torch.Size, one_in: float, keeps_tables: bool) -> tuple[int, ...]:
    strides = [1] * len(shape)
    if len(shape) >= 2 and one_in > 1:
        first = int(len(shape) == 3)  # a stack of experts has a matrix for each
        height, width = shape[first : first + 2]
        most_down, most_across = (max(1, side // SHORTEST_SIDE) for side in (height, width))
        down = min(max(math.sqrt(one_in), one_in / most_across), most_down)
        if height > 16 * width:  # each row of a head that is sampled costs a logit a token
            down = 1 if keeps_tables else min(one_in, 2 * down)
        down = _odd(round(down))
        strides[first : first + 2] = down, min(_odd(math.ceil(one_in / down)), width)
    return tuple(strides)


def _odd(stride: int) -> int:
    """A long even stride would meet the same few dimensions in every attention head."""
    return stride | 1 if stride > 4 else stride


def _block(parameter: Tensor, index: Index, start: int) -> Block:
    shape, source, target = [], [], []
    for picked, length, held in zip(index, parameter.shape, shards.extent(parameter), strict=True):
        before, through, count = (
            len(range(end)[picked]) for end in (held.start, held.stop, length)
        )
        shape.append(count)
        source.append(slice((picked.start - held.start) % picked.step, None, picked.step))
        target.append(slice(before, through))
    place = slice(start, start + math.prod(shape))
    return Block(index, tuple(shape), place, tuple(source), tuple(target))
