"""Find the gradient of each part of a micro-batch's loss, and leave the trainer's graph alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reward_lens.probe import passes
from reward_lens.probe.sketch import Sketch
from reward_lens.probe.weights import Tensors
from reward_lens.tap.trl.loss import LossParts, Part


class Split:
    """The trainer's own backward pass gives the sum of the parts, unless the loss holds more.

    Every other gradient takes a forward and a backward pass of ours, with the trainer's dropout.
    """

    def __init__(
        self, model: nn.Module, parameters: Tensors, sketch: Sketch, loss: LossParts, scale: float
    ) -> None:
        self.model, self.parameters, self.sketch, self.loss = model, parameters, sketch, loss
        self.scale = scale  # the trainer's, without which float16 gradients would underflow
        self.parts = loss.parts()
        self._total = torch.zeros(sketch.size)
        self._slopes: dict[int, Tensor] = {}  # that the trainer's pass brought to each output

    def overhear(
        self, value: Tensor, hooks: ExitStack, guard: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """Listen to the trainer's pass from `value`, for as long as `hooks` stays open."""
        outputs = {i: out for i, out in enumerate(self.loss.outputs[:2]) if out.requires_grad}
        is_hooked = any(parameter._backward_hooks for parameter in self.parameters.values())
        if is_hooked or _reaches_weights_around(value, outputs.values()):
            return

        def hear_slope(output: int, slope: Tensor | None) -> None:
            with guard():
                if slope is not None:
                    self._slopes[output] = slope / self.scale + self._slopes.get(output, 0)

        def hear_gradient(name: str, gradient: Tensor | None) -> None:
            with guard():
                if gradient is not None:
                    self.sketch.add(self._total, {name: gradient}, 1 / self.scale)

        for index, output in outputs.items():
            hooks.enter_context(output.register_hook(partial(hear_slope, index)))
        for name, parameter in self.parameters.items():
            hooks.enter_context(parameter.register_hook(partial(hear_gradient, name)))

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Each part's name and sketched gradient, once the trainer's pass is over."""
        overheard = self.parts[:1] if self._heard_the_parts_alone() else []
        for part in self.parts[len(overheard) :]:
            gradient = self._replay(part)
            self._total -= gradient
            yield part.name, gradient
        for part in overheard:
            yield part.name, self._total

    def _heard_the_parts_alone(self) -> bool:
        for output in {*self._slopes, *(part.output for part in self.parts)}:
            if (heard := self._slopes.get(output)) is None:
                return False
            error = heard - sum(part.slope for part in self.parts if part.output == output)
            if not error.norm() <= 8 * torch.finfo(heard.dtype).eps * heard.norm():
                return False
        return True

    def _replay(self, part: Part) -> Tensor:
        sketched = torch.zeros(self.sketch.size)
        with passes.borrowed(self.model, self.parameters):
            output = self.loss.forward_again()[part.output]
            found = passes.gradients(output, self.parameters, part.slope * self.scale)
        self.sketch.add(sketched, found, 1 / self.scale)
        return sketched


def _reaches_weights_around(value: Tensor, outputs: Iterable[Tensor]) -> bool:
    """Whether `value` depends on a weight by a path that passes through none of `outputs`."""
    seen = {(output.grad_fn, output.output_nr) for output in outputs}
    edges = {(value.grad_fn, value.output_nr)}
    while edges := edges - seen:
        seen |= edges
        nodes = [node for node, _ in edges if node]
        if any(hasattr(node, "variable") for node in nodes):
            return True
        edges = {edge for node in nodes for edge in node.next_functions}
    return False
