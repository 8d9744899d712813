"""The next step of bitsandbytes' Adam and AdamW, whether 8-bit, 32-bit or paged."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from reward_lens.probe import shards
from reward_lens.probe.sketch import Sketch

BLOCK = 256  # consecutive coordinates share the scale of their 8-bit moments


def is_adam(optimizer: Any) -> bool:
    return type(optimizer).__module__ in ("bitsandbytes.optim.adam", "bitsandbytes.optim.adamw")


def steps(
    optimizer: Any, names: dict[int, str], sketch: Sketch
) -> Iterator[tuple[str, float, Tensor, Tensor]]:
    """Each parameter's name, learning rate, change and P, on the sketched coordinates.

    The step is taken in float32 before the moments are quantised again, so it needs no others.
    """
    for i, group in enumerate(optimizer.param_groups):
        for j, parameter in enumerate(group["params"]):
            if parameter.grad is None or (name := names.get(id(parameter))) is None:
                continue
            config, state = optimizer.get_config(i, j, group), optimizer.state.get(parameter, {})
            rate, (beta1, beta2), t = float(config["lr"]), config["betas"], state.get("step", 0) + 1
            weight, g = sketch.held(name, parameter), sketch.held(name, parameter.grad).float()
            m, v = (_moment(state, k, sketch, name, g.device) if state else 0.0 for k in (1, 2))
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
            denominator = v.sqrt() / math.sqrt(1 - beta2**t) + config["eps"]
            decayed = weight.float() * (1 - rate * config["weight_decay"])
            after = decayed.addcdiv_(m, denominator, value=-rate / (1 - beta1**t))
            yield name, rate, after.to(weight.dtype).float() - weight.float(), 1 / denominator


def _moment(
    state: dict[str, Tensor], order: int, sketch: Sketch, name: str, device: torch.device
) -> Tensor:
    stored = state[f"state{order}"]
    if getattr(stored, "is_paged", False):
        # Torch reads paged memory from the host, which some systems forbid while a kernel runs.
        torch.accelerator.synchronize(device)
    held = sketch.held(name, stored).to(device)
    if held.dtype != torch.uint8:
        return held
    places = torch.zeros((), dtype=torch.long, device=device)
    for length, picked in zip(shards.local(stored).shape, sketch.blocks[name].source, strict=True):
        places = places[..., None] * length + torch.arange(length, device=device)[picked]
    return state[f"qmap{order}"][held.long()] * state[f"absmax{order}"][places // BLOCK]
