"""Capacity and cost: what a move in the parameters can reach, and what the moves made spent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.measure.efficiency import crossfit
from reward_lens.measure.reconcile.cost import cost
from reward_lens.stats.groups import Groups
from reward_lens.measure.loading import load, load_language
from reward_lens.measure.frame.run import Features, Run
from reward_lens.stats.estimates import UNKNOWN, Estimate, divide, ratio_of_sums
from reward_lens.record import Record, RecordLike, open_record
from reward_lens.result import Result, noted, require_choice, table

__all__ = ["MetricG", "cost", "metric_g"]

MOST_ROLLOUTS = 4096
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
    record = open_record(record)
    if rung == 2:
        return _rung_2(load_language(record, features, "Rung 2"), record, model, rollouts)
    run = load(record, features)
    covariance = run.centred.T @ run.centred / np.sum(run.groups.sizes - 1)
    heritability = {
        name: Estimate(1.0, 0.0, 1.0, 1.0) if spread else UNKNOWN
        for name, spread in zip(run.names, run.spread, strict=True)
    }
    note = "Rung 0 assumes that all variation can be reached. Rung 2 measures it."
    return MetricG(
        0, tuple(run.names), covariance, covariance, heritability, "upper",
        len(run.centred), {}, 1.0, True, (note, *run.notes),
    )  # fmt: skip


def _rung_2(run: Run, record: Record, model: Any, rollouts: int) -> MetricG:
    if model is None:
        raise InputError("Rung 2 scores rollouts with the policy. Pass it as model=.")
    if not 0 < rollouts <= MOST_ROLLOUTS:
        raise InputError(f"rollouts is {rollouts}. Use at most {MOST_ROLLOUTS}.")
    from reward_lens.probe import gram  # only rung 2 needs torch

    step = gram.step_of(model, record)
    rows = _nearest_rows(run, step, rollouts)
    groups = Groups(run.groups.index[rows])
    if len(groups) < crossfit.FEWEST_GROUPS:
        raise InputError(
            f"Rung 2 needs {crossfit.FEWEST_GROUPS} groups with token ids and got {len(groups)}. "
            "Raise rollouts, or record a longer run."
        )
    centred = run.centred[rows]
    kernel = gram.score_gram(model, run.config, run.rows.take(rows), groups.bounds)
    fit = crossfit.cross_fit(kernel, centred, groups)

    # For any direction, 2·Cov(δ, f) − Var(δ) is at most G_ii, and the natural gradient attains it.
    dof, fitted = len(rows) - len(groups), fit.predictions
    cross = fitted.T @ centred
    explained, total = groups.sum(fitted * (2 * centred - fitted)), groups.sum(centred**2)
    heritability = [
        ratio_of_sums(*pair).within(0, 1) for pair in zip(explained.T, total.T, strict=True)
    ]
    steps = run.rows["step"].to_numpy()[rows]
    notes = [f"Scored {len(rows)} rollouts of steps {steps[0]} to {steps[-1]} at step {step}."]
    if steps[0] != step or steps[-1] != step:
        notes.append("Rollouts of other steps stand for this policy only if it moved little.")
    return MetricG(
        2,
        tuple(run.names),
        _positive_part((cross + cross.T - fitted.T @ fitted) / dof, np.sqrt(total.sum(0) / dof)),
        centred.T @ centred / dof,
        dict(zip(run.names, heritability, strict=True)),
        "lower",
        len(rows),
        dict(zip(run.names, fit.damping.tolist(), strict=True)),
        fit.plug_in_noise,
        fit.plug_in_noise > DEGENERATE,
        (*notes, *run.notes),
    )


def _nearest_rows(run: Run, step: int, rollouts: int) -> np.ndarray:
    """Whole groups with token ids, nearest to `step`, and on a tie not yet trained on."""
    offset = run.steps[run.batches.index] - step
    chosen: list[int] = []
    for group in np.lexsort((offset < 0, np.abs(offset))):
        rows = run.groups.rows(group)
        if len(chosen) + run.groups.sizes[group] > rollouts:
            break
        ids = (run.rows[name][rows].to_pylist() for name in ("prompt_token_ids", "token_ids"))
        if all(row and row[0] >= 0 for column in ids for row in column):  # −1 marks a redaction
            chosen += range(rows.start, rows.stop)
    return np.array(sorted(chosen) or [0])


def _positive_part(matrix: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """G cannot be negative in any direction, though a cross-fitted estimate can."""
    outer = np.outer(spread, spread)
    values, vectors = np.linalg.eigh(divide(matrix, outer))
    return (vectors * np.maximum(values, 0)) @ vectors.T * outer
