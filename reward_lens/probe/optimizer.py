"""Rebuild an optimiser's next step on the sketched coordinates, from its state and formula."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from reward_lens.probe.sketch import Sketch
from reward_lens.probe.weights import Tensors
from reward_lens.wording.notes import Coded, coded

KNOWN = (Adam, AdamW, RMSprop, SGD)


class Step(NamedTuple):
    """One update, on the sketched coordinates."""

    change: Tensor  # with momentum, weight decay and rounding to the weights' type
    gradient: Tensor  # after clipping
    preconditioner: Tensor  # P, times the group's learning rate over the largest one


def learning_rate(optimizer: Optimizer) -> float:
    return max(float(group["lr"]) for group in optimizer.param_groups)


def why_unknown(optimizer: Optimizer) -> Coded | None:
    if type(optimizer) in KNOWN:
        return None
    return coded("unknown_optimizer", name=type(optimizer).__name__)


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """The optimiser's name, and the constants of its momentum filter."""
    group = optimizer.param_groups[0]
    facts: dict[str, Any] = {"name": type(optimizer).__name__}
    if type(optimizer) in (Adam, AdamW):
        facts["momentum"] = float(group["betas"][0])
    elif type(optimizer) in KNOWN:
        facts |= {key: group[key] for key in ("momentum", "dampening", "nesterov") if key in group}
    return facts


def rehearse(optimizer: Optimizer, parameters: Tensors, sketch: Sketch) -> Step:
    """Step a copy of the optimiser that holds only the sketched coordinates.

    These optimisers treat each coordinate alone, so the copy repeats their arithmetic and its
    rounding. It never sees the real update, so the real update can disagree with it.
    """
    names = {id(p): name for name, p in parameters.items()}
    groups, copies, states = [], {}, {}
    for group in optimizer.param_groups:
        members = []
        for parameter in group["params"]:
            if parameter.grad is None or (name := names.get(id(parameter))) is None:
                continue
            small = copies[name] = _copy(sketch, name, parameter)
            small.grad = _copy(sketch, name, parameter.grad)
            states[small] = {
                key: _copy(sketch, name, value)
                if key != "step" and torch.is_tensor(value)
                else copy.deepcopy(value)
                for key, value in optimizer.state.get(parameter, {}).items()
            }
            members.append(small)
        groups.append({**group, "params": members})
    replica = type(optimizer)(groups)  # type: ignore[call-arg]
    replica.state.update(states)
    before = {name: small.clone() for name, small in copies.items()}
    replica.step()

    step = Step(*sketch.zeros(3))
    largest = learning_rate(optimizer)
    group_of = {small: group for group in replica.param_groups for small in group["params"]}
    for name, small in copies.items():
        group = group_of[small]
        change, gradient, preconditioner = (sketch.slot(name, vector) for vector in step)
        assert small.grad is not None
        change[...] = small.float() - before[name].float()
        gradient[...] = small.grad
        relative = float(group["lr"]) / largest if largest else 1.0
        preconditioner[...] = relative * _preconditioner(group, replica.state[small])
    return step


def _copy(sketch: Sketch, name: str, tensor: Tensor) -> Tensor:
    return sketch.held(name, tensor).clone(memory_format=torch.contiguous_format)


def _preconditioner(group: dict[str, Any], state: dict[str, Tensor]) -> Tensor | float:
    if "exp_avg_sq" in state:
        second = state.get("max_exp_avg_sq", state["exp_avg_sq"]).float()
        second = second / (1 - float(group["betas"][1]) ** state["step"].double())
    elif "square_avg" in state:
        second = state["square_avg"].float()
        if "grad_avg" in state:
            second = (second - state["grad_avg"].float() ** 2).clamp(min=0)
    else:
        return 1.0
    return 1 / (second.sqrt() + group["eps"])
