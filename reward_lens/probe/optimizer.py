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
    names = {id(p): name for name, p in parameters.items() if name in sketch.blocks}
    groups, copies, states = [], {}, {}
    for group in optimizer.param_groups:
        members = []
        for parameter in group["params"]:
            if parameter.grad is None or (name := names.get(id(parameter))) is None:
                continue
            small = copies[name] = sketch.select(name, parameter)
            small.grad = sketch.select(name, parameter.grad)
            states[small] = {
                key: sketch.select(name, value)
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

    step = Step(*torch.zeros(3, sketch.size))
    largest = learning_rate(optimizer)
    group_of = {small: group for group in replica.param_groups for small in group["params"]}
    for name, small in copies.items():
        place, group = sketch.blocks[name].place, group_of[small]
        assert small.grad is not None
        step.change[place] = small.float() - before[name].float()
        step.gradient[place] = small.grad
        relative = float(group["lr"]) / largest if largest else 1.0
        step.preconditioner[place] = relative * _preconditioner(group, replica.state[small])
    return step


def _preconditioner(group: dict[str, Any], state: dict[str, Tensor]) -> Tensor | float:
    if "exp_avg_sq" in state:
        second = state.get("max_exp_avg_sq", state["exp_avg_sq"]).float()
        second = second / (1 - float(group["betas"][1]) ** float(state["step"]))
    elif "square_avg" in state:
        second = state["square_avg"].float()
        if "grad_avg" in state:
            second = (second - state["grad_avg"].float() ** 2).clamp(min=0)
    else:
        return 1.0
    return 1 / (second.sqrt() + group["eps"])
