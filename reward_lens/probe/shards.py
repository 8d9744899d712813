"""Weights that FSDP2 or ZeRO-3 spreads over ranks. For ordinary weights this does nothing."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Size, Tensor, nn

from reward_lens.probe import zero


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    tensor = getattr(tensor, "ds_tensor", tensor).detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def shape(tensor: Tensor) -> Size:
    """Of the whole tensor."""
    return getattr(tensor, "ds_shape", tensor.shape)


def are_sharded(parameters: Mapping[str, Tensor]) -> bool:
    return any(hasattr(p, "to_local") or zero.is_cut(p) for p in parameters.values())


def reshard(model: nn.Module) -> None:
    """Drop the gathered copies, which a later pass would use even after the shards had changed."""
    for module in model.modules():
        if callable(release := getattr(module, "reshard", None)):
            release()


def root(model: nn.Module) -> Any:
    return next(module for module in model.modules() if hasattr(module, "reshard"))


def passing(model: nn.Module) -> AbstractContextManager[None]:
    """Leave a sharded model ready to train, even if a pass stops half way."""
    return zero.passing(model) if zero.are_cut(model.parameters()) else _passing(model)


@contextmanager
def _passing(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Exception:
        root(model).reset_iter_state()
        raise
    finally:
        reshard(model)


def extent(tensor: Any) -> list[range]:
    """Along each dimension, the part of a tensor that this rank holds."""
    if not hasattr(tensor, "to_local"):
        return [range(length) for length in tensor.shape]
    (chunk,) = tensor.__create_chunk_list__()
    return [range(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True)]


def is_first_copy(tensor: Any, rank: int) -> bool:
    """Whether this rank is the first of those that hold the same part of a tensor."""
    if not hasattr(tensor, "to_local"):
        return rank == 0 or zero.is_cut(tensor)
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(place for placement, place in places if placement.is_replicate())


def whole(tensor: Any) -> Tensor:
    tensor = tensor.detach()
    if not hasattr(tensor, "to_local"):
        return tensor
    # Memory that is short must run out here, and not inside the gather with others waiting.
    local(tensor).new_empty(tensor.numel() + tensor.device_mesh.size() * tensor.stride(0))
    return tensor.full_tensor()
