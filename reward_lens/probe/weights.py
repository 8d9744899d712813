"""Digests, host-memory snapshots and temporary swaps of a model's weights."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from blake3 import blake3
from torch import Tensor, nn

Tensors = Mapping[str, Tensor]


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def others(model: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    """The parameters that are not named, less those offloaded to disk."""
    named = set(names)
    return {n: p for n, p in model.named_parameters() if n not in named and not p.is_meta}


def digest(tensors: Tensors) -> str:
    """BLAKE3 of each tensor's name, type, shape and bytes, in order of name."""
    hasher = blake3()
    for name in sorted(tensors):
        tensor = tensors[name].detach().to_dense().cpu().contiguous()
        hasher.update(f"{name}\0{tensor.dtype}\0{list(tensor.shape)}\0".encode())
        hasher.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return "blake3:" + hasher.hexdigest()


def snapshot(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(t, dtype=torch.float32).item() for t in tensors))


@contextmanager
def swapped(parameters: Tensors, temporary: Tensors, current: Tensors) -> Iterator[None]:
    """Hold `temporary` in the parameters, then put back `current`, their snapshot."""
    try:
        _load(parameters, temporary)
        yield
    finally:
        _load(parameters, current)


@torch.no_grad()
def _load(parameters: Tensors, values: Tensors) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(values[name])
