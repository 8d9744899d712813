"""The completions that TRL logs, and ms-swift after it: a batch for each logging step."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from reward_lens.importers import cells, inference
from reward_lens.importers.files import UnfinishedError
from reward_lens.importers.formats import evaluations
from reward_lens.importers.imported import Format, Imported
from reward_lens.importers.reshape import SHARED, spread
from reward_lens.importers.table import Row, Table, are_numbers
from reward_lens.stats.groups import Groups
from reward_lens.wording.notes import Coded, coded, weighting

_IN_TRL = {"each_reward": "normalize_then_sum"} | {
    by: f"sum_then_normalize with scale_rewards={by!r}" for by in ("group", "batch", "none")
}
_NO_SCORES = ("step", "gen_step", "prompt", "completion", "solution", SHARED)


def _understand(rows: Table, files: Sequence[Path], is_swift: bool) -> Imported:
    advantages = "advantages" if is_swift else "advantage"
    step = "step" if "step" in rows.columns else "gen_step"
    rows, left_out = _training_batches(rows, step, files)
    steps = cells.whole_numbers(rows, step)
    advantage = np.nan_to_num(cells.numbers(rows, advantages), posinf=0, neginf=0)
    names = (name for name in rows.columns if name not in (*_NO_SCORES, advantages))
    scores = cells.numeric(rows, names, advantages)
    matrix = np.array(list(scores.values())).reshape(-1, len(rows)).T
    # With several turns, ms-swift logs all but the last as the prompt, so a group's prompts differ.
    has_turns = is_swift and np.any(scores.get("num_turns", 1) > 1)
    prompts = [""] * len(rows) if has_turns else rows.columns["prompt"]
    size, scaling, fitted = inference.trl_recipe(matrix, advantage, prompts, Groups(steps))
    weights = (
        {} if fitted is None else {n: w for n, w in zip(scores, fitted.tolist(), strict=True) if w}
    )
    blocks = (
        coded("blocks_unweighted", size=size)
        if fitted is None
        else coded(
            "blocks_weighted", size=size, scaling=_IN_TRL[scaling.by], weights=weighting(weights)
        )
    )
    rewards = {name: scores.pop(name) for name in list(weights or scores)}
    source = Imported(
        rows=rows,
        text="completion",
        prompt="prompt",
        is_decoded=is_swift,
        is_one_turn=True,
        steps=steps,
        groups=(np.arange(len(rows)) // size).tolist(),
        rewards=rewards,
        weights=weights,
        advantage=advantage,
        features=scores,
        scaling=scaling,
        used=[step, advantages],
        inferred=[
            blocks,
            coded("latest_turn_only" if is_swift else "latest_batch_only"),
            *left_out,
        ],
    )
    return source.with_logged_steps() if step == "step" else source


def _training_batches(rows: Table, step: str, files: Sequence[Path]) -> tuple[Table, list[Coded]]:
    """Without repeats, evaluations, and the steps that a resume went back on."""
    logged = cells.whole_numbers(rows, step)
    batches = Groups(np.array(rows.columns[SHARED], object) if SHARED in rows.columns else logged)
    steps = logged[batches.starts]
    resumed_at = np.where(np.diff(steps) < 0, steps[1:], np.inf)
    is_current = steps < np.minimum.accumulate(np.append(resumed_at, np.inf)[::-1])[::-1]
    others = [column for name, column in rows.columns.items() if name not in (step, SHARED)]
    # A batch that served several logged steps is logged again each time.
    distinct = groupby(
        np.flatnonzero(is_current).tolist() if SHARED in rows.columns else range(len(batches)),
        lambda batch: repr([column[batches.rows(batch)] for column in others]),
    )
    firsts = [next(repeats) for _, repeats in distinct]
    prompts = [rows.columns["prompt"][batches.rows(batch)] for batch in firsts]
    stated = evaluations.stated(files[0]) if step == "step" else set()
    is_evaluation = evaluations.among(steps[firsts], prompts, stated)
    kept = np.array(firsts)[~is_evaluation]
    if not len(kept):
        raise UnfinishedError(
            "An evaluation wrote every batch in these files, so none is training data. "
            "To analyse them all the same, use --format table."
        )
    evaluated = list(map(str, steps[firsts][is_evaluation]))
    shown = ", ".join(evaluated[:8]) + (" and more" if evaluated[8:] else "")
    notes = [coded("evaluations_left_out", steps=shown)] if evaluated else []
    return rows.take(np.isin(batches.index, kept)), notes


def _spread_batch(row: Row) -> Iterable[Row]:
    scores = (n for n, cell in row.cells.items() if isinstance(cell, list) and are_numbers(cell))
    return spread("completion", "prompt", "step", *scores)(row)


TRL = Format(
    "trl",
    ("step", "prompt", "completion", "advantage"),
    [],
    partial(_understand, is_swift=False),
)
SWIFT = Format(
    "ms-swift",
    ("step|gen_step", "prompt", "completion", "advantages"),
    [_spread_batch],
    partial(_understand, is_swift=True),
)
