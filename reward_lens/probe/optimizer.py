"""Rebuild an optimiser's next step on the sketched coordinates, from its state and formula."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from reward_lens.probe import bnb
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
    if type(optimizer) in KNOWN or bnb.is_adam(optimizer):
        return None
    return coded("unknown_optimizer", name=_name(optimizer))


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """The optimiser's name, and the constants of its momentum filter."""
    group = optimizer.param_groups[0]
    facts: dict[str, Any] = {"name": _name(optimizer)}
    if type(optimizer) in (Adam, AdamW) or bnb.is_adam(optimizer):
        facts["momentum"] = float(group["betas"][0])
    elif type(optimizer) in KNOWN:
        facts |= {key: group[key] for key in ("momentum", "dampening", "nesterov") if key in group}
    return facts


def rehearse(optimizer: Optimizer, parameters: Tensors, sketch: Sketch) -> Step:
    """This never sees the real update, so the real update can disagree with it."""
    names = {id(p): name for name, p in parameters.items()}
    step, largest = Step(*sketch.zeros(3)), learning_rate(optimizer)
    steps = bnb.steps if bnb.is_adam(optimizer) else _steps_of_a_copy
    for name, rate, change, preconditioner in steps(optimizer, names, sketch):
        gradient = parameters[name].grad
        assert gradient is not None
        relative = rate / largest if largest else 1.0
        sketch.slot(name, step.change)[...] = change
        sketch.slot(name, step.gradient)[...] = sketch.held(name, gradient)
        sketch.slot(name, step.preconditioner)[...] = relative * preconditioner
    return step


def _name(optimizer: Optimizer) -> str:
    """Torch's names stand for torch's formulas, so a namesake is given its package's too."""
    kind = type(optimizer)
    if bnb.is_adam(optimizer):
        return "AdamW"  # even its Adam decouples the weight decay
    if kind not in KNOWN and any(kind.__name__ == known.__name__ for known in KNOWN):
        return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    return kind.__name__


def _steps_of_a_copy(
    optimizer: Optimizer, names: dict[int, str], sketch: Sketch
) -> Iterator[tuple[str, float, Tensor, Tensor | float]]:
    """Each parameter's name, learning rate, change and P, from a copy that holds only the sketch.

    These optimisers treat each coordinate alone, so the copy repeats their arithmetic and its
    rounding.
    """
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
    group_of = {small: group for group in replica.param_groups for small in group["params"]}
    for name, small in copies.items():
        group, change = group_of[small], small.float() - before[name].float()
        yield name, float(group["lr"]), change, _preconditioner(group, replica.state[small])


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
