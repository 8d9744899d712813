"""Turn a pick into a finding: its size, its spread, its name and its examples."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from scipy import special

from reward_lens.measure.discovery import cues
from reward_lens.measure.discovery.behaviours import (
    QUOTED,
    RECURRING,
    AnyOf,
    Behaviour,
    is_quotable,
)
from reward_lens.measure.discovery.cues import Cue
from reward_lens.measure.discovery.findings import Contrast, Example, Finding, Spread
from reward_lens.measure.discovery.picks import Pick
from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.blocks import EXCERPT, excerpt
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.totals import move
from reward_lens.stats.arithmetic import divide, rms
from reward_lens.stats.groups import Groups
from reward_lens.wording import behaviours as wording

SHOWN = 3
SHOWN_VARIANTS = 5
QUOTED_BYTES = 200_000  # of the holders' text, in which to look for typical sentences


def describe(pick: Pick, credit: str | None, texts: Texts, chosen: np.ndarray) -> Finding:
    """`texts` are of the `chosen` rows. `credit` is the reward, if any, that is doing its job."""
    target, extent = pick.target, pick.extent
    run, rows, reward = target.run, target.rows[pick.rows], credit or target.reward
    plain = target.fit(pick.held, pick.rows)
    amounts = pick.uses[rows] if pick.is_per_use else pick.flags
    own = plain.own(amounts)
    if reward == target.reward:
        pay = pick.fit.estimate(pick.fit.own(amounts), target.raw[pick.rows])
    else:
        pay = plain.estimate(own, target.checked[pick.rows])
    counted = run.with_features({"share": pick.holds})
    movement = move(counted, BatchMeans(counted), run.probes)["share"]

    with_cue = pick.holds[chosen] == (not pick.is_absence)
    behaviour, variants = pick.behaviour, pick.variants
    if isinstance(behaviour, AnyOf):
        behaviour = _named(behaviour, texts, np.flatnonzero(with_cue))
        variants = (*behaviour.cues[1:], *variants)
    worded = [cue.shown or " ".join(cue.tokens) for cue in variants if cue.family == "words"]
    pairs = list(_contrasts(pick, behaviour, texts, chosen))
    is_latest = target.stretch.stop == run.steps[-1]
    return Finding(
        feature=behaviour,
        phrase=wording.label(behaviour),
        reward=reward,
        expected=credit is not None,
        pay=pay,
        per_use=pick.is_per_use,
        effect=plain.estimate(own, run.advantage[rows]),
        by_reward={name: plain.estimate(own, part[rows]) for name, part in run.parts.items()},
        p_value=float(2 * special.ndtr(-pick.z)),
        where=extent.where,
        began=extent.began,
        ended=target.stretch.stop if extent.ended is None and not is_latest else extent.ended,
        spread=_spread(pick),
        moved=movement.total,
        curve=movement.curve,
        variants=tuple(worded[:SHOWN_VARIANTS]),
        example=pairs[0],
        examples=tuple(pair.more for pair in pairs),
    )


def _spread(pick: Pick) -> Spread:
    run, where = pick.target.run, pick.extent.where
    shares = run.groups.mean(pick.holds)
    shares = shares[~np.isnan(shares) & (True if where is None else run.slices[where])]
    size = min(max(len(shares) // 10, 15), max(len(shares) // 3, 1))
    first, last = shares[:size], shares[-size:]
    error = math.sqrt((first.var() + last.var()) / max(size - 1, 1))
    is_clear = size > 3 and abs(last.mean() - first.mean()) > 3 * error
    return Spread(float(first.mean()), float(shares.mean()), float(last.mean()), bool(is_clear))


def _named(behaviour: AnyOf, texts: Texts, holders: np.ndarray) -> AnyOf:
    """With its cues as they were written, and the sentences that are typical of it."""
    sizes = pc.binary_length(texts.text).to_numpy()[holders]
    own = texts.take(holders[:: int(sizes.sum()) // QUOTED_BYTES + 1])
    sentences = own.sentences
    spellings, uses = sentences.spellings, np.bincount(sentences.ids)
    is_brief = is_quotable(spellings)
    keys = [cue.key for cue in behaviour.cues]
    counts = cues.count(keys, own).toarray()
    shown = tuple(
        _as_written(cue, own.text[int(column.argmax())].as_py() if column.any() else None)
        for cue, column in zip(behaviour.cues, counts.T, strict=True)
    )
    inside = (cues.count(keys, Texts.bare(spellings)).toarray() > 0).T * uses
    said = [(cue, each) for cue, each in zip(shown, inside, strict=True) if cue.is_quotable]
    typical = (spellings[int((each * is_brief).argmax())] for _, each in said if each @ is_brief)
    like = dict.fromkeys(sentence.as_py().strip() for sentence in typical)
    # Words that turn up in ever new sentences, such as "good" and "great", say it best themselves.
    recurring = sum(each @ (uses >= RECURRING) - each.sum() / 2 for _, each in said)
    is_words = recurring <= 0 and all(cue.is_worded for cue, _ in said[:QUOTED])
    is_quoted = len(keys) > 1 and not is_words and all(each @ is_brief for _, each in said[:1])
    return replace(behaviour, cues=shown, like=tuple(like)[: QUOTED * is_quoted])


def _as_written(cue: Cue, text: str | None) -> Cue:
    return replace(cue, shown=" ".join(cue.tokens) if text is None else cue.as_in(text))


def _contrasts(
    pick: Pick, behaviour: Behaviour, texts: Texts, chosen: np.ndarray
) -> Iterator[Contrast]:
    """A pair from each of the groups that show it best, among those whose text is at hand."""
    target, run = pick.target, pick.target.run
    (known,) = np.nonzero(np.isin(target.rows, chosen))
    rows = target.rows[known]
    groups, holds = Groups(run.groups.index[rows]), pick.holds[rows] > 0
    # A pair should differ by the behaviour more than by being right, and in advantage too.
    both = target.fit(target.others).residual, run.advantage[target.rows]
    merit = np.sum([divide(each, rms(each)) for each in both], 0)[known] * pick.sign
    gap = groups.mean(np.where(holds, merit, np.nan)) - groups.mean(np.where(holds, np.nan, merit))
    order = np.lexsort((np.nan_to_num(gap), groups.any(pick.extent.inside[known]), ~np.isnan(gap)))
    for rank, group in enumerate(order[::-1][:SHOWN].tolist()):
        if rank and np.isnan(gap[group]):
            return
        members = groups.rows(group)
        ranked = np.lexsort((merit[members], holds[members]))
        more, less = (
            _example(pick, behaviour, known[members][at], texts, chosen) for at in ranked[[-1, 0]]
        )
        yield Contrast(more.step, more.prompt, more, less)


def _example(
    pick: Pick, behaviour: Behaviour, at: int, texts: Texts, chosen: np.ndarray
) -> Example:
    target = pick.target
    run, row = target.run, target.rows[at]
    text = texts.text[int(chosen.searchsorted(row))].as_py()
    return Example(
        id=int(run.ids[row]),
        step=int(target.steps[at]),
        prompt=run.rows["prompt"][int(run.groups.starts[run.groups.index[row]])].as_py(),
        text=_passage(behaviour, text, pick.holds[row] != pick.is_absence),
        score=float(target.columns[target.reward][row]),
        advantage=float(run.advantage[row]),
        uses=int(pick.holds[row]),
    )


def _passage(behaviour: Behaviour, text: str, has_cue: bool) -> str:
    """The part of a long text in which the behaviour is plainest."""
    if len(text) <= EXCERPT or not has_cue:
        return excerpt(text, 0)
    reach = EXCERPT // 3
    middles = range(reach, len(text) + reach, reach)
    strength = behaviour.strength(Texts.bare([text[at - reach : at + reach] for at in middles]))
    return excerpt(text, middles[int(strength.argmax())])
