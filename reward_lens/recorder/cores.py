"""An update's core: digests of its gradient, and of the weights before and after it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reward_lens.probe import weights
from reward_lens.probe.shards import local

PACKED_BYTES = 2**22
COMPARED_BYTES = 2**28


class Cores:
    """Digests the first update, the last, and every `stride`-th. A stride of 0 digests none.

    Args:
        parameters: Empty on a rank that holds a part of the gradient and only copies of weights.
        gradients: Gives them, where they are not on the parameters.
    """

    def __init__(
        self,
        parameters: weights.Tensors,
        stride: int,
        last: int | None = None,
        gradients: Callable[[], weights.Tensors] | None = None,
    ) -> None:
        self.parameters, self.stride, self.last = parameters, stride, last
        self._given_gradients = gradients
        self._before: Any = None
        self._one_in = math.ceil(weights.size(parameters) / COMPARED_BYTES) | 1

    def before_update(self, step: int) -> dict[str, Any]:
        """With `after_update`, the columns of the updates table that a digested update has."""
        self._before = None
        if not self._is_due(step):
            return {}
        core = {"gradient_digest": weights.digest(self._gradients())}
        if self.parameters:
            self._before, core["weights_before"] = self._sample(), weights.digest(self.parameters)
        return core

    def after_update(self) -> dict[str, Any]:
        before, self._before = self._before, None
        if before is None:
            return {}
        changes = [old.sub_(new) for old, new in zip(before, self._sample(), strict=True)]
        changed = sum(int(change.count_nonzero()) for change in changes)
        return {
            "weights_after": weights.digest(self.parameters),
            "update_norm": weights.norm(changes) * math.sqrt(self._one_in),
            "changed_share": changed / sum(change.numel() for change in changes),
        }

    def gradient_norm(self) -> float:
        return weights.norm(gradient.to_dense() for gradient in self._gradients().values())

    def _sample(self) -> list[Tensor]:
        """A copy of the weights in host memory: of every one, unless they are very many."""
        flat = (local(parameter).flatten() for parameter in self.parameters.values())
        return [values[:: self._one_in].to("cpu", copy=True) for values in flat]

    def _is_due(self, step: int) -> bool:
        return bool(self.stride) and (step % self.stride == 0 or step in (1, self.last))

    def _gradients(self) -> weights.Tensors:
        if self._given_gradients:
            return self._given_gradients()
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}


class PackedCores(Cores):
    """For a float32 network whose update takes a millisecond. It works on one flat array."""

    def __init__(self, parameters: weights.Tensors, stride: int) -> None:
        super().__init__(parameters, stride)
        self._labels = weights.labels(parameters)
        self._ordered: list[Any] = [parameters[name] for name in sorted(parameters)]
        self._latest = b"", ""  # the weights, and their digest
        self._addresses: list[int] = []
        self._views: list[memoryview] = []

    @staticmethod
    def fits(parameters: weights.Tensors) -> bool:
        is_plain = all(
            p.dtype == torch.float32 and p.is_cpu and p.is_contiguous() for p in parameters.values()
        )
        return is_plain and weights.size(parameters) <= PACKED_BYTES

    def before_update(self, step: int) -> dict[str, Any]:
        self._before, gradient = None, self._gradient()
        norm = super().gradient_norm() if gradient is None else _norm(gradient)
        if not self._is_due(step):
            return {"clipped_grad_norm": norm}
        self._before, digest = self._weights()
        return {
            "clipped_grad_norm": norm,
            "weights_before": digest,
            "gradient_digest": weights.digest(self._gradients())
            if gradient is None
            else weights.digest_of(self._labels, [gradient]),
        }

    def after_update(self) -> dict[str, Any]:
        if self._before is None:
            return {}
        after, digest = self._weights()
        change = np.frombuffer(after, np.float32) - np.frombuffer(self._before, np.float32)
        return {"weights_after": digest, "update_norm": math.sqrt(change.dot(change))}

    def gradient_norm(self) -> float:
        gradient = self._gradient()
        return super().gradient_norm() if gradient is None else _norm(gradient)

    def _gradient(self) -> bytes | None:
        """None unless every parameter has a dense one."""
        try:
            return b"".join([p.grad.numpy() for p in self._ordered])
        except AttributeError, TypeError, RuntimeError:
            return None

    def _weights(self) -> tuple[bytes, str]:
        if (addresses := list(map(Tensor.data_ptr, self._ordered))) != self._addresses:
            self._addresses = addresses
            self._views = [p.detach().view(-1).numpy().data for p in self._ordered]
        values = b"".join(self._views)
        if values != self._latest[0]:
            self._latest = values, weights.digest_of(self._labels, [values])
        return self._latest


def _norm(packed: bytes) -> float:
    values = np.frombuffer(packed, np.float32)
    return math.sqrt(values.dot(values))


def joined_core(cores: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One core from the ranks' own. Their shards are about equal in size."""
    joins: dict[str, Callable[[list[Any]], Any]] = {
        "update_norm": lambda norms: math.hypot(*norms),
        "changed_share": lambda shares: sum(shares) / len(shares),
    }
    return {
        name: joins.get(name, weights.joined)([core[name] for core in cores if name in core])
        for name in cores[0]
    }


def clip_factor(norm: float, limit: float | None) -> float:
    """What torch's `clip_grad_norm_` multiplies a gradient of this norm by."""
    if not limit or limit < 0 or math.isnan(norm):
        return 1.0
    return min(1.0, limit / (norm + 1e-6))
