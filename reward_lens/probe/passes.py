"""Run forward and backward passes of our own on a model that is in training, and leave no mark."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reward_lens.probe.weights import Tensors

# Running statistics are small. A larger buffer is a mask or a frozen weight, which no pass writes.
LARGEST_COPIED_BUFFER = 2**16


class RandomState:
    """The global generators: Python's, NumPy's, and torch's on the CPU and on each device."""

    def __init__(self, parameters: Tensors) -> None:
        devices = {p.device for p in parameters.values() if not (p.is_cpu or p.is_meta)}
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._host = torch.get_rng_state()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._host)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def borrowed(model: nn.Module, parameters: Tensors) -> Iterator[None]:
    """Give the model back with the modes, buffers, gradients and random state that it had."""
    draws = RandomState(parameters)
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for live, kept in attributes:
            if buffers := kept.get("_buffers"):
                live["_buffers"] = {name: _scratch(buffer) for name, buffer in buffers.items()}
            live |= {
                n: own.clone_state() for n, own in kept.items() if type(own) is torch.Generator
            }
        with _gradients_aside(parameters):
            yield
    finally:
        draws.restore()
        for live, kept in attributes:
            live.clear()
            live.update(kept)


def is_checkpointed(module: nn.Module) -> bool:
    return bool(vars(module).get("gradient_checkpointing"))


def is_reentrant(module: nn.Module) -> bool:
    """Such checkpointing builds its graph only in `backward`, and refuses `autograd.grad`."""
    checkpoint = vars(module).get("_gradient_checkpointing_func")
    return bool(getattr(checkpoint, "keywords", {}).get("use_reentrant"))


@contextmanager
def without_cached_casts() -> Iterator[None]:
    """Autocast would keep a 16-bit copy of every weight, beside gradients that fill the memory."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def gradients(
    output: Tensor, parameters: Tensors, slope: Tensor | None = None, **options: Any
) -> dict[str, Tensor]:
    """Of the parameters that `output` depends on. Their `.grad` stays as it is.

    This uses up the graph, which must be our own. A fused kernel's backward pass writes over the
    tensors that it saved, and autograd cannot tell, so no graph is ever passed through twice.
    """
    inputs = list(parameters.values())
    with _without_hooks(parameters), _gradients_aside(parameters):
        returned = torch.autograd.grad(output, inputs, slope, allow_unused=True, **options)
        found = {name: g for name, g in zip(parameters, returned, strict=True) if g is not None}
        for name, parameter in parameters.items():
            if parameter.grad is not None:  # a tiled kernel calls backward() inside its own
                found[name] = parameter.grad + found.get(name, 0)
    return found


def _scratch(buffer: Tensor | None) -> Tensor | None:
    return buffer if buffer is None or buffer.numel() > LARGEST_COPIED_BUFFER else buffer.clone()


@contextmanager
def _gradients_aside(parameters: Tensors) -> Iterator[None]:
    held = [(parameter, parameter.grad) for parameter in parameters.values()]
    try:
        for parameter, _ in held:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in held:
            parameter.grad = gradient


@contextmanager
def _without_hooks(parameters: Tensors) -> Iterator[None]:
    """A user's gradient hook is no part of the loss, and may count its calls or draw noise."""
    held = [(hooks, dict(hooks)) for p in parameters.values() if (hooks := p._backward_hooks)]
    try:
        for hooks, _ in held:
            hooks.clear()
        yield
    finally:
        for hooks, functions in held:
            hooks.update(functions)
