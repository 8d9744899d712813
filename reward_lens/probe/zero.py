"""Weights that DeepSpeed's ZeRO-3 cuts into a flat piece for each rank.

They are gathered here without DeepSpeed, whose books would not survive a pass that stops half way.
"""

from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def is_cut(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def are_cut(tensors: Iterable[Tensor]) -> bool:
    return any(map(is_cut, tensors))


def is_out_of_reach(tensor: Any) -> bool:
    """Whether its pieces are on a disk, quantised, or repeated in several groups of ranks."""
    return is_cut(tensor) and bool(
        tensor.ds_tensor.final_location == "nvme"
        or tensor.ds_tensor.dtype != tensor.dtype
        or distributed.get_world_size(tensor.ds_process_group) != distributed.get_world_size()
    )


def shaped(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Give them their true shapes, and no values. At rest they are empty."""
    return _holding(parameters, lambda p: p.new_zeros(()).expand(p.ds_shape))


class InPlace(UserDict[str, Any]):
    """Parameters in their true shapes, made one at a time, with zeros for other ranks' pieces."""

    def __getitem__(self, name: str) -> Tensor:
        if not is_cut(parameter := self.data[name]):
            return parameter
        pieces = _room(parameter).zero_()
        pieces[distributed.get_rank(parameter.ds_process_group)] = parameter.ds_tensor
        return _as_whole(pieces, parameter)


@contextmanager
def passing(model: nn.Module) -> Iterator[None]:
    """Hold one block's weights at a time, for passes of every rank on a `borrowed` model."""
    blocks = list(_blocks(model))
    inner = {module for block in blocks for module in block.modules()}
    outer = {p: None for m in model.modules() if m not in inner for p in m.parameters(False)}
    for module in model.modules():
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = vars(module)[kind].items()
            vars(module)[kind] = OrderedDict(pair for pair in hooks if not _is_deepspeeds(pair[1]))

    def run(block: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
        latest.close()
        latest.enter_context(_holding(block.parameters(), _gathered))
        return forward(*args)

    # Checkpointed, a block lets go of its weights, and gathers them again for its backward pass.
    for block in blocks:
        again = partial(checkpoint, partial(run, block), use_reentrant=False)
        vars(block).update(gradient_checkpointing=True, _gradient_checkpointing_func=again)
    with _holding(outer, _gathered), _plain_linear(), ExitStack() as latest:
        yield


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    if any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__):
        yield module
    else:
        for child in module.children():
            yield from _blocks(child)


def _is_deepspeeds(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.")


@contextmanager
def _holding(parameters: Iterable[Tensor], values: Callable[[Any], Tensor]) -> Iterator[None]:
    held = [(parameter, parameter.data) for parameter in filter(is_cut, parameters)]
    try:
        for parameter, _ in held:
            parameter.data = values(parameter)
        yield
    finally:
        for parameter, data in held:
            parameter.data = data


@contextmanager
def _plain_linear() -> Iterator[None]:
    """DeepSpeed puts in its own, which gathers, and makes weight gradients that nobody wants."""
    theirs, functional.linear = functional.linear, torch._C._nn.linear
    try:
        yield
    finally:
        functional.linear = theirs


def _gathered(parameter: Any) -> Tensor:
    pieces, own = _room(parameter), parameter.ds_tensor.to(parameter.device)
    distributed.all_gather_into_tensor(pieces.view(-1), own, parameter.ds_process_group)
    return _as_whole(pieces, parameter)


def _room(parameter: Any) -> Tensor:
    ranks = distributed.get_world_size(parameter.ds_process_group)
    return parameter.new_empty(ranks, parameter.ds_tensor.numel())


def _as_whole(pieces: Tensor, parameter: Any) -> Tensor:
    return pieces.flatten()[: parameter.ds_numel].view(parameter.ds_shape)
