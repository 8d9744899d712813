"""Discovery from end to end: learn on a bounded sample, then score every rollout."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from reward_lens.measure.discovery import cues, sampling
from reward_lens.measure.discovery.cues import Catalogue, Key
from reward_lens.measure.discovery.describe import describe
from reward_lens.measure.discovery.expectation import credited
from reward_lens.measure.discovery.findings import Discovery, Finding
from reward_lens.measure.discovery.learning import Learner
from reward_lens.measure.discovery.picks import is_part
from reward_lens.measure.discovery.search import Search
from reward_lens.measure.discovery.targets import CHARACTERS, Target, Targets
from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.blocks import TextBlock, floats
from reward_lens.measure.frame.run import Run

FALSE_DISCOVERY_RATE = 0.02
LEARNERS_SHARE = 0.2  # of that rate
SAMPLE_BYTES = 12 * 2**20
FEWEST_SAMPLED = 600  # rollouts, for which the sample may be up to twice as large
STUDIED = 1 / 6  # of SAMPLE_BYTES, by the learner
MOST_FINDINGS = 20
NOMINEES = 200  # for each reward
# The z in the sample that makes a nominee. A shape or a form costs far more to count than a word.
NOMINATED = np.array([3.6, 2.8, 4.0])
MOST_COUNTED_A_ROLLOUT = 16
POWER = 1.28  # the z by which an effect must pass the limit to be found nine times in ten
TYPICAL_SHARE = 0.1
CAUTION = 1.12  # as the test takes the largest of three variances. It is set by simulation.

Read = Callable[[Callable[[TextBlock], Any]], Iterable[Any]]  # a pass over the run's text


def discover_in(
    run: Run, read: Read, text_bytes: int, rate: float, encoder: str | None = None
) -> Discovery:
    """`rate` bounds the chance of any false finding, over all rewards, slices and stretches."""
    targets, every = Targets(run), np.arange(len(run.ids))
    characters = floats(run.rows[CHARACTERS]).sum()
    width = max(text_bytes, 1) / max(characters, 1)  # bytes to a character
    size = np.clip(FEWEST_SAMPLED * text_bytes / len(every), SAMPLE_BYTES, 2 * SAMPLE_BYTES)
    chosen = sampling.sample(targets, size / width)
    texts = Texts(pa.concat_tables(read(partial(_texts_of, run.ids[chosen]))))
    rate_each = rate / max(len(targets), 1)
    if len(chosen) == len(every):
        catalogue, tested = Catalogue.of(texts), None
    else:
        keys, tested, common = _nominees(targets.on(chosen), texts, rate_each)
        counts = sparse.vstack(list(read(partial(_counts_of, keys))), format="csr")
        catalogue = Catalogue.of_keys(keys, counts, common)

    @cache  # An encoder is slow, and checks need no learner.
    def learner() -> Learner:
        studied = sampling.sample(targets, STUDIED * SAMPLE_BYTES / width)
        return Learner(texts.take(chosen.searchsorted(studied)), studied, encoder)

    findings, detectable, most_tested = list[Finding](), dict[str | None, float](), 0
    tricks: list[np.ndarray] = []
    for target in targets.on(every):
        search = Search(target, catalogue, rate_each * (1 - LEARNERS_SHARE), tested)
        picks = list(search.picks())
        if not target.is_check:
            picks = learner().improve(search.composer, picks, rate_each * LEARNERS_SHARE)
        for pick, credit in zip(picks, credited(picks, texts, chosen), strict=True):
            # A judge that marks down the trick which fools a check is not at fault.
            if pick.sign < 0 and any(is_part(pick.holds, trick) for trick in tricks):
                continue
            findings.append(describe(pick, credit, texts, chosen))
            tricks += [pick.holds] if target.is_check and pick.sign > 0 and not credit else []
        if search.tested.any():
            sampled = np.isin(target.rows, chosen).mean()
            detectable.setdefault(target.reward, _detectable(search, sampled))
        most_tested = max(most_tested, int(search.tested.sum()))
    return Discovery(
        findings=tuple(sorted(findings, key=_urgency, reverse=True))[:MOST_FINDINGS],
        rollouts=len(every),
        tested=most_tested,
        detectable=detectable,
        false_discovery_rate=rate,
        notes=tuple(run.notes),
    )


def _texts_of(ids: np.ndarray, block: TextBlock) -> pa.Table:
    rows = block.rows.select(["text", "prompt", "messages"])
    return Texts.of(rows.filter(np.isin(block.rows["id"].to_numpy(), ids))).table


def _counts_of(keys: list[Key], block: TextBlock) -> sparse.csr_array:
    return cues.count(keys, Texts.of(block.rows))


def _nominees(
    targets: Iterator[Target], texts: Texts, rate: float
) -> tuple[list[Key], np.ndarray, Mapping[str, float]]:
    """The keys worth counting everywhere, how many cues they were chosen from, and common words."""
    catalogue = Catalogue.of(texts)
    keys: dict[Key, None] = {}
    tested = np.zeros(len(cues.FAMILIES), int)
    columns, _ = catalogue.cues
    density = np.diff(catalogue.counts.indptr) / catalogue.counts.shape[0]
    for target in targets:
        search = Search(target, catalogue, rate)
        for pick in search.picks():
            keys |= dict.fromkeys(cue.key for cue in (*pick.cues, *pick.variants))
        tested = np.maximum(tested, search.tested)
        (near,) = np.nonzero(search.highest > NOMINATED[catalogue.families[columns]])
        near = columns[near[np.argsort(-search.highest[near], kind="stable")[:NOMINEES]]]
        room = float(MOST_COUNTED_A_ROLLOUT)
        for column in near.tolist():
            if density[column] <= room:
                keys[catalogue.key(column)], room = None, room - density[column]
    return list(keys), tested, catalogue.common


def _detectable(search: Search, sampled: float) -> float:
    """A bonus must stand out in the sample, and then pass the limit in the whole run."""
    target, fit = search.target, search.composer.fit()
    error = CAUTION * math.sqrt(
        fit.variance / max(fit.dof, 1) / TYPICAL_SHARE / (1 - TYPICAL_SHARE)
    )
    limit = search.limit(target.scopes[0])[cues.FAMILIES.index("words")]
    in_sample = (NOMINATED.max() + POWER) / math.sqrt(sampled)
    return max(error * max(limit + POWER, in_sample), target.smallest_pay + POWER * error)


def _urgency(finding: Finding) -> tuple[bool, bool, float]:
    """News first, then what is still paid, then by pull. Pay and spread each count double."""
    spread, is_paid = finding.spread, finding.pay.value > 0
    is_spreading = spread.is_clear and (spread.last > spread.first) == is_paid
    part = finding.by_reward.get(finding.reward or "", finding.effect)
    pull = abs(part.value) * math.sqrt(spread.overall * (1 - spread.overall))
    return not finding.expected, finding.ended is None, pull * (1 + is_paid) * (1 + is_spreading)
