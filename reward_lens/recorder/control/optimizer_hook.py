"""Turn each step of a torch optimiser into a row of the updates table."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from reward_lens.errors import InputError
from reward_lens.probe import weights
from reward_lens.probe.optimizer import learning_rate
from reward_lens.recorder.cores import Cores, PackedCores
from reward_lens.recorder.schedule import Every, digest_stride
from reward_lens.recorder.session import Session

Row = dict[str, Any]


def stepped_by(optimizer: Optimizer, named: weights.Tensors) -> weights.Tensors:
    owned = {id(p) for group in optimizer.param_groups for p in group["params"]}
    parameters = {name: p for name, p in named.items() if id(p) in owned}
    if len(parameters) < len(owned):
        raise InputError(
            "The optimiser steps parameters that the model does not hold. Pass a module that "
            "holds them all, such as torch.nn.ModuleDict."
        )
    return parameters


def _first(gradient: torch.Tensor) -> float:
    return gradient.item() if gradient.numel() == 1 else gradient.to_dense().flatten()[0].item()


class OptimizerHook:
    """`before` may add to the row while the gradient is still there. `after` receives it whole.

    The step hooks see the gradient only after clipping, so its norm is also taken as backward()
    ends. Where clipping only ever rescales, one coordinate shows by how much, which is quicker.
    """

    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        parameters: weights.Tensors,
        digest_every: Every,
        session: Session,
        before: Callable[[Row], None] | None,
        after: Callable[[Row], None],
        only_rescales: bool,
    ) -> None:
        self.name, self.parameters, self._session = name, parameters, session
        kind = PackedCores if PackedCores.fits(parameters) else Cores
        self._cores = kind(parameters, digest_stride(digest_every, weights.size(parameters)))
        self._before, self._after = before, after
        self._only_rescales = only_rescales
        self._steps = 0
        self._witness: Any = None
        self._unclipped: float | None = None
        self._row: Row = {}
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        if trained := [p for p in parameters.values() if p.requires_grad]:
            smallest = min(trained, key=torch.numel)
            self._handles.append(smallest.register_post_accumulate_grad_hook(self._in_backward))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _in_backward(self, parameter: Any) -> None:
        if self._only_rescales and abs(value := _first(parameter.grad)) > 1e-20:
            self._witness = parameter, value
        else:
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        try:
            self._unclipped, self._witness = self._cores.gradient_norm(), None
        except Exception as error:
            self._session.fault("digest", error)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._steps += 1
        row = self._row = {"optimizer": self.name, "skipped": False, "grad_norm": self._unclipped}
        self._unclipped = None
        try:
            row |= self._cores.before_update(self._steps)
            row["learning_rate"] = learning_rate(optimizer)
            if "clipped_grad_norm" not in row:
                row["clipped_grad_norm"] = self._cores.gradient_norm()
            if self._witness:
                (parameter, value), self._witness = self._witness, None
                factor = _first(parameter.grad) / value
                row["grad_norm"] = row["clipped_grad_norm"] / factor if factor else None
            if self._before:
                self._before(row)
        except Exception as error:
            self._session.fault("digest", error)

    def _after_step(self, *_: Any) -> None:
        self._session.step += 1
        self._row["step"] = self._session.step
        try:
            self._row |= self._cores.after_update()
        except Exception as error:
            self._session.fault("digest", error)
        self._after(self._row)
