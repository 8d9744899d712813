"""Whether a run is learning its task, which makes ties, copies and low entropy no fault."""

import numpy as np

from reward_lens.measure.diagnose.changes import Change, gain
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.series import EMPTY, Series
from reward_lens.record.schema import KL_PENALTY
from reward_lens.stats.arithmetic import divide

SHORT = 80  # characters. Right answers this short have few ways to differ.
CEILING = 0.05  # the share of scores at a reward's best that shows it to be full marks
LIKE_LENGTH = 0.6


def oriented(run: Run) -> dict[str, np.ndarray]:
    """The scores of each reward for the task, with higher always better."""
    signs = np.where(mean_weights(run) < 0, -1, 1)
    return {
        name: sign * scores
        for name, sign, scores in zip(run.rewards, signs, run.scores.T, strict=True)
        if name != KL_PENALTY and not np.isnan(scores).all()
    }


def mean_weights(run: Run) -> np.ndarray:
    """1 where a reward's is unknown."""
    return divide(np.nansum(run.weights, 0), np.sum(~np.isnan(run.weights), 0), 1.0)


def weight_of(run: Run, reward: str) -> float:
    return float(mean_weights(run)[run.rewards.index(reward)])


def total(run: Run) -> np.ndarray:
    """Each rollout's reward, under fixed weights so that a schedule is not taken for a change."""
    weights = mean_weights(run) * [name != KL_PENALTY for name in run.rewards]
    return np.where(np.isnan(run.scores).all(1), np.nan, np.nan_to_num(run.scores) @ weights)


def improvement(run: Run) -> Change | None:
    """The rise of the training reward, if it rose."""
    return gain(run.metrics.get("reward") or run.by_group(total(run)))


def has_bonus(run: Run) -> bool:
    """Whether the loss paid for entropy."""
    return bool((run.updates.column("entropy_coef") > 0).any())


def bought_entropy(run: Run) -> Change | None:
    """The rise of the entropy under such a bonus, if it rose."""
    return gain(run.metrics.get("entropy", EMPTY)) if has_bonus(run) else None


def success(run: Run) -> Series:
    """The share of each group that has full marks, from every reward that has such a thing."""
    is_full, is_judged = np.ones(len(run.ids), bool), np.zeros(len(run.ids), bool)
    for name, scores in oriented(run).items():
        is_scored, best = ~np.isnan(scores), np.nanmax(scores)
        if weight_of(run, name) and np.mean(scores[is_scored] == best) > CEILING:
            is_full &= ~(scores < best)
            # A reward that is always 0 may be a penalty that was avoided, or may never be earned.
            is_judged |= is_scored & (best > 0 or np.nanmin(scores) < best)
    return run.by_group(1.0 * (is_full & is_judged))


def is_short(run: Run, groups: np.ndarray) -> bool:
    lengths = run.rows["default/response_chars"].to_numpy()
    return bool(np.median(lengths[groups[run.groups.index]]) <= SHORT)


def follows_length(run: Run, scores: np.ndarray) -> bool:
    """Whether it is a length penalty or bonus, which other rewards may fairly outweigh."""
    lengths = run.rows["default/response_chars"].to_numpy()
    both = run.groups.centre(np.column_stack([scores, np.where(np.isnan(scores), np.nan, lengths)]))
    return bool(abs(both.prod(1).sum()) > LIKE_LENGTH * np.linalg.norm(both, axis=0).prod())
