"""The diagnosis of a sampler whose probabilities are not the trainer's."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.diagnose.sampling import MOSTLY
from reward_lens.measure.frame.run import Run

NOTABLE = 0.1  # of the rollouts masked
WIDE_GAP = 0.1  # nats a token, several times what 16-bit rounding gives
FEWEST_ROLLOUTS = 16


def sampler_mismatch(run: Run, rate: float) -> Iterator[Diagnosis]:
    mismatch = run.updates.mismatch
    if mismatch is None or "response_tokens" not in run.names:
        return
    is_known = np.isfinite(mismatch.log_ratio)
    tokens = np.maximum(run.column("response_tokens")[is_known], 1)
    if (count := len(tokens)) < FEWEST_ROLLOUTS:
        return
    gaps, share = mismatch.log_ratio[is_known] / tokens, mismatch.masked_share
    is_masking = special.bdtrc(round(share * count) - 1, count, NOTABLE) < rate
    if is_masking or np.abs(gaps).mean() > WIDE_GAP:
        facts = {"share": share, "rollouts": count, "is_masking": bool(is_masking)}
        sizes = {"gap": float(gaps.mean()), "size": float(np.abs(gaps).mean())}
        yield Diagnosis.of(run, "sampler_mismatch", **facts, **sizes).mild(share <= MOSTLY)
