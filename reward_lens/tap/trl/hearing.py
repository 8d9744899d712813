"""Hear a micro-batch's scores in the trainer's own backward pass, or in a replay of it."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from reward_lens.probe.head import Fused
from reward_lens.probe.language import Scorer
from reward_lens.probe.scores import Tally
from reward_lens.probe.sketch import Sketch
from reward_lens.tap.trl.loss import ENTROPY, LOG_PROBABILITY, ROUTER, LossParts, Part

# How far a rollout's gradient may be from a multiple of its score, as under a KL term. By
# Cauchy-Schwarz this bounds the error of s·d, as a share of its usual size.
IMPURITY = 0.05
# The router loss reaches a score only through the routers, so an equal slope does less to it.
ROUTER_REACH = 0.2
FAINT = 1e-4  # an advantage whose gradient float16 may lose


class Ride:
    """The gradient Σ_a c_a s_a gives each score s_a, wherever its factor c_a is not 0.

    The factors are those that the pass really carries, so no term that a subclass adds can bias
    the scores unseen.
    """

    def __init__(self, loss: LossParts, tally: Tally) -> None:
        self.loss, self.tally = loss, tally
        self._slopes: dict[int, Tensor] = {}

    def follow(self, value: Tensor) -> None:
        """Listen for the slopes that the backward pass from `value` brings to the model."""
        outputs = enumerate(self.loss.outputs)
        live = {i: out for i, out in outputs if out is not None and out.requires_grad}
        if not _reaches_weights_around(value, live.values()):
            for index, output in live.items():
                output.register_hook(partial(self._slopes.__setitem__, index))

    def finish(self, scorer: Scorer) -> np.ndarray:
        """Turn the tally into scores. Returns which rollouts have one."""
        loss, mask = self.loss, self.loss.mask
        slope, entropy, router = (self._slope(i) for i in (LOG_PROBABILITY, ENTROPY, ROUTER))
        scorer.head.add_fused(self.tally, _fused(loss, slope), loss.temperature)
        tokens = mask.sum(1).clamp(min=1)
        factor = slope.sum(1) / tokens
        spread = ROUTER_REACH * router * mask / mask.sum().clamp(min=1)
        strays = torch.cat([slope - factor[:, None] * mask, entropy, spread], 1)
        is_pure = (strays / factor[:, None]).norm(dim=1) <= IMPURITY
        _divide(self.tally, factor)
        return (is_pure & (loss.inputs["advantages"].abs() > FAINT)).cpu().numpy()

    def _slope(self, output: int) -> Tensor:
        slope = self._slopes.get(output)
        return self.loss.mask * 0.0 if slope is None else slope.float()


def replay(scorer: Scorer, loss: LossParts, part: Part, sketches: Sequence[Sketch]) -> Tally:
    """Both passes again, for one part of the loss and with the trainer's dropout.

    A fused kernel's backward pass writes over what it saved, so no graph is passed through twice.
    """
    tally = Tally(len(loss.mask), sketches)
    # The pass always starts at the log-probabilities, since FSDP2 gathers each layer on the way.
    slopes = {LOG_PROBABILITY: loss.mask * 0.0, part.output: part.slope * loss.scale}
    with scorer.passing():
        with scorer.listener.following(tally):
            outputs = loss.forward_again()
        scorer.listener.backward([outputs[index] for index in slopes], list(slopes.values()))
        fused = _fused(loss, slopes[LOG_PROBABILITY], slopes.get(ENTROPY))
        scorer.head.add_fused(tally, fused, loss.temperature)
    _divide(tally, loss.mask.new_ones(1) * loss.scale)
    return tally


def replay_scores(
    scorer: Scorer, loss: LossParts, plain: Part, sketches: Sequence[Sketch]
) -> tuple[Tally, Tensor]:
    """Each rollout's score, and its factor in the plain policy gradient.

    Those with an advantage carry their own slopes, and so round as they did for the trainer.
    """
    mask = loss.mask
    factor = plain.slope.sum(1) / mask.sum(1).clamp(min=1)
    is_loud = (factor != 0) & (loss.inputs["advantages"].abs() > FAINT)
    carried = factor.where(is_loud, 1 / mask.sum().clamp(min=1))
    slope = plain.slope.where(is_loud[:, None], carried[:, None] * mask)
    tally = replay(scorer, loss, plain._replace(slope=slope), sketches)
    _divide(tally, carried)
    return tally, factor


def _fused(loss: LossParts, slope: Tensor, entropy_slope: Tensor | None = None) -> Fused:
    return Fused(
        tokens=loss.inputs["completion_ids"],
        log_probabilities=loss.outputs[LOG_PROBABILITY].detach(),
        slope=slope,
        candidates=loss.inputs.get("sampling_mask"),
        entropies=loss.outputs[ENTROPY].detach(),
        entropy_slope=entropy_slope,
    )


def _divide(tally: Tally, factors: Tensor) -> None:
    for matrix in tally.matrices.values():
        matrix /= factors[:, None].to(matrix.device)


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
