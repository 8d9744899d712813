"""Capacity and cost: what a move in the parameters can reach, and what the moves made spent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.measure.analysis import Analysis
from reward_lens.measure.efficiency import crossfit
from reward_lens.measure.frame.run import Features, Run
from reward_lens.record import Record, RecordLike
from reward_lens.result import Result, arrow_table, noted, require_choice, table
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.estimates import UNKNOWN, Estimate, ratio_of_sums
from reward_lens.stats.groups import Groups
from reward_lens.wording.notes import say

MOST_ROLLOUTS = 4096
SPARE = 4
# Above this, the plug-in estimate would call a feature of pure noise mostly heritable.
DEGENERATE = 0.5


@dataclass(frozen=True, repr=False)
class MetricG(Result):
    """G = J F⁻¹ Jᵀ over `names`, and each feature's heritability h² = G_ii / C_ii.

    Attributes:
        bound: Rung 0 is an upper bound on h². Rung 2 is a lower bound that rises with rollouts.
        damping: Each feature's λ, as a multiple of the scores' mean squared norm.
        plug_in_noise: The h² that pure noise would get without cross-fitting.
        degenerate: Whether that is above a half, which makes a plug-in figure meaningless.
    """

    rung: int
    names: tuple[str, ...]
    matrix: np.ndarray
    covariance: np.ndarray
    heritability: Mapping[str, Estimate]
    bound: str
    rollouts: int
    damping: Mapping[str, float]
    plug_in_noise: float
    degenerate: bool
    notes: tuple[str, ...]

    def __str__(self) -> str:
        header = ("feature", f"h², {self.bound} bound (rung {self.rung})", "λ")
        rows = [(n, h2, f"{self.damping.get(n, 0):.3g}") for n, h2 in self.heritability.items()]
        return noted(self.notes, table(header, rows))

    def to_table(self) -> pa.Table:
        return arrow_table(
            {"feature": n, "heritability": h2} for n, h2 in self.heritability.items()
        )


def metric_g(
    record: RecordLike,
    features: Features = None,
    rung: int = 0,
    model: Any = None,
    rollouts: int = 192,
) -> MetricG:
    """Estimate how far a move in the parameters can shift each feature.

    Args:
        rung: 0 takes G = C and needs no model. 2 cross-fits G from the model's scores.
        model: For rung 2, the policy at the start, the end, a checkpoint or a digested update.
        rollouts: For rung 2, how many to score, taken in whole groups nearest the model's step.
    """
    require_choice("rung", rung, (0, 2))
    analysis = Analysis(record, features)
    if rung == 2:
        analysis.require_text("Rung 2")
        return _rung_2(analysis.run, analysis.record, model, rollouts)
    run = analysis.run
    covariance = run.centred.T @ run.centred / np.sum(run.groups.sizes - 1)
    heritability = {
        name: Estimate(1.0, 0.0, 1.0, 1.0) if spread else UNKNOWN
        for name, spread in zip(run.names, run.spread, strict=True)
    }
    return MetricG(
        rung=0,
        names=tuple(run.names),
        matrix=covariance,
        covariance=covariance,
        heritability=heritability,
        bound="upper",
        rollouts=len(run.centred),
        damping={},
        plug_in_noise=1.0,
        degenerate=True,
        notes=(say("rung_0"), *run.notes),
    )


def _rung_2(run: Run, record: Record, model: Any, rollouts: int) -> MetricG:
    if model is None:
        raise InputError("Rung 2 scores rollouts with the policy. Pass it as model=.")
    if not 0 < rollouts <= MOST_ROLLOUTS:
        raise InputError(f"rollouts is {rollouts}. Use at most {MOST_ROLLOUTS}.")
    from reward_lens.probe import gram  # only rung 2 needs torch

    step = gram.step_of(model, record)
    rows = _nearest_rows(run, record, step, rollouts)
    groups = Groups(run.groups.index[rows])
    if len(groups) < crossfit.FEWEST_GROUPS:
        raise InputError(
            f"Rung 2 needs {crossfit.FEWEST_GROUPS} groups with token ids and got {len(groups)}. "
            "Raise rollouts, or record a longer run."
        )
    centred = run.centred[rows]
    kernel = gram.score_gram(model, record.config, record.fetch(run.ids[rows]), groups.bounds)
    fit = crossfit.cross_fit(kernel, centred, groups)

    # For any direction, 2·Cov(δ, f) − Var(δ) is at most G_ii, and the natural gradient attains it.
    dof, fitted = len(rows) - len(groups), fit.predictions
    cross = fitted.T @ centred
    explained, total = groups.sum(fitted * (2 * centred - fitted)), groups.sum(centred**2)
    heritability = [
        ratio_of_sums(*pair).within(0, 1) for pair in zip(explained.T, total.T, strict=True)
    ]
    steps = run.rows["step"].to_numpy()[rows]
    notes = [say("scored", count=len(rows), first=steps[0], last=steps[-1], step=step)]
    if steps[0] != step or steps[-1] != step:
        notes.append(say("other_steps"))
    matrix = (cross + cross.T - fitted.T @ fitted) / dof
    return MetricG(
        rung=2,
        names=tuple(run.names),
        matrix=_positive_part(matrix, np.sqrt(total.sum(0) / dof)),
        covariance=centred.T @ centred / dof,
        heritability=dict(zip(run.names, heritability, strict=True)),
        bound="lower",
        rollouts=len(rows),
        damping=dict(zip(run.names, fit.damping.tolist(), strict=True)),
        plug_in_noise=fit.plug_in_noise,
        degenerate=fit.plug_in_noise > DEGENERATE,
        notes=(*notes, *run.notes),
    )


def _nearest_rows(run: Run, record: Record, step: int, rollouts: int) -> np.ndarray:
    """Whole groups with token ids, nearest to `step`, and on a tie not yet trained on."""
    offset = run.steps[run.by_step.index] - step
    nearest = np.lexsort((offset < 0, np.abs(offset)))
    # Some more are fetched than are needed, since a redacted group has no ids to score.
    nearest = nearest[np.cumsum(run.groups.sizes[nearest]) <= SPARE * rollouts]
    (near,) = np.nonzero(np.isin(run.groups.index, nearest))
    stored = record.fetch(run.ids[near])
    prompts, completions = (stored[n].to_pylist() for n in ("prompt_token_ids", "token_ids"))
    pairs = zip(prompts, completions, strict=True)
    is_blank = [not all(ids and ids[0] >= 0 for ids in pair) for pair in pairs]
    usable = nearest[~np.isin(nearest, run.groups.index[near[np.flatnonzero(is_blank)]])]
    chosen = usable[np.cumsum(run.groups.sizes[usable]) <= rollouts]
    return np.flatnonzero(np.isin(run.groups.index, chosen)) if len(chosen) else np.zeros(1, int)


def _positive_part(matrix: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """G cannot be negative in any direction, though a cross-fitted estimate can."""
    outer = np.outer(spread, spread)
    values, vectors = np.linalg.eigh(divide(matrix, outer))
    return (vectors * np.maximum(values, 0)) @ vectors.T * outer
