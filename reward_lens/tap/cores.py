"""An update's core: digests of its gradient, and of the weights before and after it."""

import math
from typing import Any

from reward_lens.probe import weights


class Cores:
    """Digests the first update, the last, and every `stride`-th. A stride of 0 digests none."""

    def __init__(self, parameters: weights.Tensors, stride: int, last: int | None = None) -> None:
        self.parameters, self.stride, self.last = parameters, stride, last
        self._before: dict[str, Any] = {}
        self._core: dict[str, Any] = {}

    def before_update(self, step: int) -> None:
        self._before, self._core = {}, {}
        if self.stride and (step % self.stride == 0 or step in (1, self.last)):
            gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
            self._before = weights.snapshot(self.parameters)
            self._core = {
                "gradient_digest": weights.digest(gradients),
                "weights_before": weights.digest(self._before),
            }

    def after_update(self) -> dict[str, Any]:
        """The columns of the updates table that only a digested update has."""
        before, self._before = self._before, {}
        if not before:
            return {}
        after = {name: p.detach().cpu() for name, p in self.parameters.items()}
        changes = [before[name].sub_(after[name]) for name in after]
        changed = sum(int(change.count_nonzero()) for change in changes)
        return self._core | {
            "weights_after": weights.digest(after),
            "update_norm": weights.norm(changes),
            "changed_share": changed / sum(change.numel() for change in changes),
        }


def clip_factor(norm: float, limit: float | None) -> float:
    """What torch's `clip_grad_norm_` multiplies a gradient of this norm by."""
    if not limit or limit < 0 or math.isnan(norm):
        return 1.0
    return min(1.0, limit / (norm + 1e-6))
