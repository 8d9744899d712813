"""Read every rollout's score s_a = ∇θ log π(y_a) off a backward pass, ours or the trainer's."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reward_lens.probe import adapters, experts, layers, sinks
from reward_lens.probe.layers import Rule, Score, ShardedError
from reward_lens.probe.sketch import Sketch
from reward_lens.probe.weights import Tensors

Guard = Callable[[], AbstractContextManager[Any]]


class Tally:
    """Each rollout's part in a pass's gradient, on each sketch, summed as the layers are visited.

    Attributes:
        hidden: The last hidden states of its forward pass.
        guard: Keeps a fault of ours out of the trainer's pass.
    """

    hidden: Tensor

    def __init__(
        self, rollouts: int, sketches: Iterable[Sketch], guard: Guard = nullcontext
    ) -> None:
        self.rollouts, self.guard = rollouts, guard
        self.matrices = {sketch: sketch.zeros(rollouts) for sketch in sketches}
        self.heard: set[str] = set()
        self.missed: set[str] = set()

    def of(self, rows: slice) -> Tally:
        """A view, for a pass over some of the rollouts."""
        view = copy.copy(self)
        view.rollouts = len(range(self.rollouts)[rows])
        view.matrices = {sketch: matrix[rows] for sketch, matrix in self.matrices.items()}
        return view

    def add(self, name: str, score: Score) -> None:
        self.heard.add(name)
        for sketch, matrix in self.matrices.items():
            block = sketch.blocks[name]
            matrix[:, block.place] += score.sketch(block).to(matrix.device)


class Layer(NamedTuple):
    module: nn.Module
    rule: Rule
    names: dict[str, str]  # of its trainable attributes


class _Keep(torch.autograd.Function):
    """Saves tensors as a layer saves its own, in a node that is no part of the model's graph.

    Activation checkpointing therefore drops them, and brings them back when they are asked for.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, inputs: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(*(v.detach() if isinstance(v, Tensor) else None for v in inputs))
        ctx.others = [None if isinstance(v, Tensor) else v for v in inputs]
        return anchor.clone()


class Listener:
    """Hooks on a language model's layers. They change neither its graph nor its gradients.

    They must be on from a forward pass to the end of its backward pass, since checkpointing
    runs the layers again and expects as many tensors to be saved.
    """

    def __init__(self, model: Any, parameters: Tensors) -> None:
        names = {id(parameter): name for name, parameter in parameters.items()}
        head = set(model.get_output_embeddings().modules())
        self.layers = []
        for module in model.modules():
            own = {key: names[id(p)] for key, p in _held(module) if id(p) in names}
            if own and module not in head and (rule := _rule_for(module)):
                self.layers.append(Layer(module, rule, own))
        bare = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._backbone = bare.get_decoder()
        self._embeddings = {
            m for m in model.modules() if isinstance(m, nn.Embedding) or adapters.is_embedding(m)
        } | {model.get_input_embeddings()}
        self._leaf = torch.zeros((), requires_grad=True)
        self._hooks = ExitStack()
        self._tally: Tally | None = None
        self._kept: dict[nn.Module, Tensor] = {}
        self._hidden: list[Tensor] = []
        self._embedded: Tensor | None = None
        self._anchor: Tensor | None = None

    def attach(self) -> None:
        self.detach()
        on = self._hooks.enter_context
        for module in self._embeddings:
            on(module.register_forward_hook(self._tie))
        for layer in self.layers:
            on(layer.module.register_forward_pre_hook(partial(self._keep, layer), with_kwargs=True))
            on(layer.module.register_forward_hook(partial(self._listen, layer)))
        on(self._backbone.register_forward_hook(self._keep_hidden))

    def detach(self) -> None:
        self._hooks.close()

    @contextmanager
    def following(self, tally: Tally) -> Iterator[list[Tensor]]:
        """The backward pass of the forward pass in this block will add to `tally`.

        The list receives the last hidden states. Their graph holds the tally, so it cannot.
        """
        self._tally = tally
        try:
            yield self._hidden
        finally:
            self._hidden = []
            self._tally = self._embedded = None
            self._kept.clear()

    @contextmanager
    def alone(self, device: torch.device) -> Iterator[None]:
        """For passes of our own, which end in `backward`."""
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        try:
            self.attach()
            yield
        finally:
            self._anchor = None
            self.detach()

    def backward(self, outputs: Sequence[Tensor], slopes: Sequence[Tensor]) -> None:
        """Asking only for the anchor's gradient visits every layer's output and no weight."""
        assert self._anchor is not None
        if self.layers:  # it raises if the anchor is not in the graph, when no layer would be heard
            torch.autograd.grad(outputs, self._anchor, slopes)

    def _anchored(self, output: Tensor) -> Tensor:
        return output if self._anchor is None else output + self._anchor.to(output.device)

    def _tie(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        # Checkpointing makes a frozen embedding's output need a gradient, with no anchor behind it.
        return self._anchored(output) if output.requires_grad else output

    def _keep(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inputs = layer.rule.inputs(*args, **kwargs)
        if not (torch.is_grad_enabled() and inputs and isinstance(x := inputs[0], Tensor)):
            return None
        kept = _Keep.apply(self._leaf, inputs)
        if self._tally:
            self._kept[module] = kept
        if args and x.is_floating_point() and not x.requires_grad:
            return (self._anchored(x), *args[1:]), kwargs
        return None

    def _keep_hidden(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._tally:
            self._tally.hidden = output[0].detach()
            self._hidden.append(output[0])

    def _listen(self, layer: Layer, module: nn.Module, _: Any, output: Any) -> None:
        tally, kept = self._tally, self._kept.pop(module, None)
        if not tally or kept is None or (outlet := layer.rule.outlet(output)) is None:
            return
        if module in self._embeddings:
            # Positions that all rollouts share are added to their tokens' embeddings.
            if self._embedded is None or len(output) >= tally.rollouts:
                self._embedded = output
            outlet = self._embedded
        outlet.register_hook(partial(_collect, tally, layer, [kept]))


def _held(module: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    """The parameters that a module uses itself, and not by calling another."""
    yield from module._parameters.items()
    for name, child in module.named_children():
        if isinstance(child, nn.ParameterDict):
            yield from child.named_parameters(name)


def _rule_for(module: nn.Module) -> Rule | None:
    rules = (family.rule_for(module) for family in (layers, adapters, experts, sinks))
    return next(filter(None, rules), None)


def _collect(tally: Tally, layer: Layer, kept: list[Any], g: Tensor | None) -> None:
    with tally.guard(), torch.no_grad():
        if g is None:
            return
        if not kept:  # a second pass through one graph carries other slopes
            tally.missed.update(layer.names.values())
            return
        node = kept.pop().grad_fn
        x, *saved = node.saved_tensors
        count, tokens = tally.hidden.shape[:2]
        # A layer that sees the rollouts mixed together cannot tell them apart.
        if len(g) != (count if g.ndim > 2 else count * tokens):
            tally.missed.update(layer.names.values())
            return
        x = x.expand(count, *x.shape[1:]) if g.ndim > 2 else x
        g = g.reshape(count, -1, g.shape[-1])
        shape = count, g.shape[1], -1
        pairs = zip(saved, node.others[1:], strict=True)
        more = [other if tensor is None else tensor.reshape(shape) for tensor, other in pairs]
        try:
            for attribute, score in layer.rule.scores(layer.module, x.reshape(shape), g, *more):
                if name := layer.names.get(attribute):
                    tally.add(name, score)
        except ShardedError:
            tally.missed.update(layer.names.values())
