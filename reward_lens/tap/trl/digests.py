"""One rank's part in the digests of a run's weights and gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from reward_lens.probe import shards, weights
from reward_lens.recorder.cores import Cores
from reward_lens.recorder.schedule import Every, digest_stride
from reward_lens.tap.trl import deepspeed, limits


class Digests:
    """Where the weights are spread over ranks each digests its own. Else the first does all."""

    def __init__(self, trainer: Any, every: Every, is_main: bool) -> None:
        self._model = trainer.model
        self.parameters = parameters = weights.trainable(trainer.model)
        are_spread = shards.are_sharded(parameters) or limits.splits_model(trainer)
        self._holds_weights = (is_main or are_spread) and not limits.hides_weights(trainer)
        # ZeRO-1 and ZeRO-2 spread the gradient, and not the weights.
        gradients = (
            partial(deepspeed.gradients, parameters) if trainer.is_deepspeed_enabled else None
        )
        stride = digest_stride(every, weights.size(parameters))
        stride *= bool(self._holds_weights or gradients) and not limits.why_no_digests(trainer)
        held = parameters if self._holds_weights else {}
        self.cores = Cores(held, stride, trainer.state.max_steps, gradients)

    def trained(self) -> str | None:
        return self._digest(self.parameters)

    def frozen(self) -> str | None:
        return self._digest(weights.others(self._model, self.parameters))

    @staticmethod
    def joined(digests: Sequence[str | None]) -> str | None:
        return weights.joined(digests) if any(digests) else None

    def _digest(self, tensors: weights.Tensors) -> str | None:
        return weights.digest(tensors) if self._holds_weights else None
