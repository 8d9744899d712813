"""Digests, host-memory snapshots and temporary swaps of a model's weights."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from blake3 import blake3
from torch import Tensor, nn

from reward_lens.probe.shards import local, shape

Tensors = Mapping[str, Tensor]


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def others(model: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    """The parameters that are not named, less those offloaded to disk."""
    named = set(names)
    return {n: p for n, p in model.named_parameters() if n not in named and not p.is_meta}


def digest(tensors: Tensors) -> str:
    """BLAKE3 of the tensors' bytes in order of name, then of their names, types and shapes."""
    flat = (local(tensors[name]).to_dense().cpu().reshape(-1) for name in sorted(tensors))
    return digest_of(labels(tensors), (t.view(torch.uint8).numpy().data for t in flat))


def digest_of(labels: bytes, pieces: Iterable[bytes | memoryview]) -> str:
    hasher = blake3()
    for piece in pieces:
        hasher.update(piece)
    return "blake3:" + hasher.update(labels).hexdigest()


def joined(digests: Iterable[str | None]) -> str:
    """One digest from each rank's digest of its shards. A rank that holds none gives None."""
    first, *others = filter(None, digests)
    return (
        "blake3-shards:" + blake3("".join([first, *others]).encode()).hexdigest()
        if others
        else first
    )


def labels(tensors: Tensors) -> bytes:
    ordered = sorted(tensors.items())
    return "".join(f"{name}\0{t.dtype}\0{list(shape(t))}\0" for name, t in ordered).encode()


def size(tensors: Tensors) -> int:
    """In bytes."""
    return sum(shape(t).numel() * t.element_size() for t in tensors.values())


def snapshot(tensors: Tensors) -> dict[str, Tensor]:
    return {name: local(tensor).to("cpu", copy=True) for name, tensor in tensors.items()}


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(t, dtype=torch.float32).item() for t in tensors))


@contextmanager
def swapped(parameters: Tensors, temporary: Tensors) -> Iterator[None]:
    """Hold `temporary` in this rank's part of the parameters, which must be few."""
    current = {name: local(parameter).clone() for name, parameter in parameters.items()}
    try:
        _load(parameters, temporary)
        yield
    finally:
        _load(parameters, current)


@torch.no_grad()
def _load(parameters: Tensors, values: Tensors) -> None:
    for name, parameter in parameters.items():
        local(parameter).copy_(values[name])
