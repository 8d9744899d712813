"""Weights that FSDP2 spreads over ranks. For ordinary weights all of this does nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def are_sharded(parameters: Mapping[str, Tensor]) -> bool:
    return any(hasattr(p, "to_local") for p in parameters.values())


def reshard(model: nn.Module) -> None:
    """Drop the gathered copies, which a later pass would use even after the shards had changed."""
    for module in model.modules():
        if callable(release := getattr(module, "reshard", None)):
            release()


def root(model: nn.Module) -> Any:
    return next(module for module in model.modules() if hasattr(module, "reshard"))


@contextmanager
def passing(model: nn.Module) -> Iterator[None]:
    """Leave a sharded model ready to train, even if a pass stops half way."""
    try:
        yield
    except Exception:
        root(model).reset_iter_state()
        raise
    finally:
        reshard(model)


class Whole:
    """Gathers one tensor at a time from its shards, so no rank ever holds them all."""

    def __init__(self, shards: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> None:
        self._shards, self._parameters = shards, parameters

    def __getitem__(self, name: str) -> Tensor:
        like: Any = self._parameters[name]
        if not hasattr(like, "to_local"):
            return self._shards[name]
        from torch.distributed.tensor import DTensor

        layout = {"shape": like.shape, "stride": like.stride()}
        shard = self._shards[name].to(like.device)
        # Memory that is short must run out here, and not inside the gather with others waiting.
        shard.new_empty(like.numel() + like.device_mesh.size() * like.stride(0))
        return DTensor.from_local(shard, like.device_mesh, like.placements, **layout).full_tensor()
