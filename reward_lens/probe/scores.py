"""The hooked backward pass: every rollout's score s_a = ∇θ log π(y_a), with no weight gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reward_lens.probe import passes, shards
from reward_lens.probe.layers import Rule, rule_for
from reward_lens.probe.sketch import Sketch
from reward_lens.probe.weights import Tensors


class Chunk(NamedTuple):
    """Some rollouts, and a forward pass that gives their logits and ∂ Σ log π / ∂ logits."""

    rows: slice
    forward: Callable[[], tuple[Tensor, Tensor]]


class Scores(NamedTuple):
    along: Tensor  # s_a · direction, shape (rollouts,)
    sketched: list[Tensor]  # for each sketch, shape (rollouts, coordinates)
    covered: set[str]  # the parameters whose scores these hold


class Layer(NamedTuple):
    module: nn.Module
    rule: Rule
    names: dict[str, str]  # of its trainable attributes


def score(
    model: nn.Module,
    parameters: Tensors,
    chunks: Sequence[Chunk],
    direction: Tensors | shards.Whole | None = None,
    sketches: Sequence[Sketch] = (),
) -> Scores:
    """Score the rollouts in `chunks`, with dropout off, leaving the model as it was."""
    rollouts = chunks[-1].rows.stop
    scores = Scores(
        torch.zeros(rollouts, dtype=torch.float64),
        [torch.zeros(rollouts, sketch.size) for sketch in sketches],
        set(),
    )
    layers = _layers(model, parameters)
    missed: set[str] = set()
    # Asking only for this scalar's gradient visits every layer's output and no weight.
    anchor = torch.zeros((), requires_grad=True)

    def collect(layer: Layer, rows: slice, x: Tensor, g: Tensor) -> None:
        count = rows.stop - rows.start
        g = g.reshape(count, -1, g.shape[-1])
        for attribute, part in layer.rule(layer.module, x.reshape(count, g.shape[1], -1), g):
            if (name := layer.names.get(attribute)) is None:
                continue
            scores.covered.add(name)
            if direction:
                scores.along[rows] += part.along(direction[name].to(g.device)).cpu()
            for sketch, matrix in zip(sketches, scores.sketched, strict=True):
                block = sketch.blocks[name]
                matrix[rows, block.place] += part.sketch(block).cpu()

    def attach(layer: Layer, rows: slice, _: nn.Module, args: Any, output: Any) -> Any:
        # A layer that sees the rollouts mixed together, as an expert does, cannot tell them apart.
        if not (args and isinstance(output, Tensor) and len(output) == rows.stop - rows.start):
            missed.update(layer.names.values())
            return None
        if not args[0].requires_grad:
            output = output + anchor.to(output.device)
        output.register_hook(partial(collect, layer, rows, args[0].detach()))
        return output

    def tie(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        # Checkpointing makes a frozen embedding's output need a gradient, with no anchor behind it.
        return output + anchor.to(output.device) if output.requires_grad else output

    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    passing = shards.passing(model) if shards.are_sharded(parameters) else _keeping_casts()
    with passes.borrowed(model, parameters), torch.enable_grad(), passing:
        _evaluate(model)
        for rows, forward in chunks:
            with ExitStack() as hooks:
                for layer in layers:
                    hook = partial(attach, layer, rows)
                    hooks.enter_context(layer.module.register_forward_hook(hook))
                for module in embeddings:
                    hooks.enter_context(module.register_forward_hook(tie))
                logits, gradient = forward()
            if layers:
                torch.autograd.grad(logits, anchor, gradient, allow_unused=True)
    return scores._replace(covered=scores.covered - missed)


def _layers(model: nn.Module, parameters: Tensors) -> list[Layer]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    layers = []
    for module in model.modules():
        own = {key: names[id(p)] for key, p in module._parameters.items() if id(p) in names}
        if own and (rule := rule_for(module)):
            layers.append(Layer(module, rule, own))
    return layers


@contextmanager
def _keeping_casts() -> Iterator[None]:
    """Let autocast convert each weight once for all the chunks."""
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


def _evaluate(model: nn.Module) -> None:
    for module in model.modules():
        # In eval mode bitsandbytes repacks a quantised weight in place, and for good.
        if not any(hasattr(p, "quant_state") for p in module.parameters(recurse=False)):
            module.training = False
