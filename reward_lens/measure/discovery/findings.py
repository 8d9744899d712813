"""Find the words and short phrases that the reward is selecting, with no features given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from reward_lens.errors import InputError
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.curve import Curve
from reward_lens.measure.loading import load_language
from reward_lens.measure.movement.totals import move
from reward_lens.measure.movement.paired import read_probes
from reward_lens.measure.discovery.phrases import Phrase, locate
from reward_lens.measure.frame.run import Run
from reward_lens.measure.discovery.scan import Pick, Scan
from reward_lens.measure.selection.differential import main_source
from reward_lens.stats.estimates import Estimate, divide, ratio_of_sums
from reward_lens.record import RecordLike
from reward_lens.result import Result, bullets, noted

FALSE_DISCOVERY_RATE = 0.02
EXCERPT = 240
SHOWN_VARIANTS = 5
LATE_ONSET = 12.0  # the rise in χ² that a later start must bring


@dataclass(frozen=True)
class Example:
    text: str
    advantage: float
    uses: int


@dataclass(frozen=True)
class Contrast:
    """Two completions of one prompt that differ in their use of a phrase."""

    step: int
    prompt: str
    more: Example
    less: Example


@dataclass(frozen=True, repr=False)
class Finding(Result):
    """A phrase that changes a completion's advantage at equal length.

    Attributes:
        effect: The advantage that one use adds, with length and higher-ranked phrases held fixed.
            Further uses count as log₂(1 + uses).
        reward: The reward function behind most of `effect`, if the record can tell.
        began: The step from which it was selected.
        moved: The change in uses per completion over the run.
        variants: Phrases that stood out only through this one.
    """

    phrase: str
    effect: Estimate
    reward: str | None
    by_reward: Mapping[str, Estimate]
    p_value: float
    began: int
    moved: Estimate
    curve: Curve
    variants: tuple[str, ...]
    example: Contrast

    @property
    def headline(self) -> str:
        verb = "favours" if self.effect.value > 0 else "penalises"
        source = f"The reward '{self.reward}'" if self.reward else "The reward"
        return f'{source} {verb} the phrase "{self.phrase}".'

    @property
    def evidence(self) -> str:
        text = f"At equal length one use changes the advantage by {self.effect}"
        if np.isnan(self.moved.value):
            return text + "."
        moved = "moved by" if self.moved.excludes_zero() else "have not clearly moved:"
        return f"{text}, from step {self.began} on. Uses per completion {moved} {self.moved}."

    def __str__(self) -> str:
        sides = (self.example.more, self.example.less)
        lines = [f"advantage {side.advantage:+.2f}: {side.text}" for side in sides]
        return bullets([f"{self.headline} {self.evidence}"]) + "\n" + bullets(lines, "    ")


@dataclass(frozen=True, repr=False)
class Discovery(Result, Sequence[Finding]):
    """The findings, ranked by how much of the advantage each explains."""

    findings: tuple[Finding, ...]
    tested: int
    false_discovery_rate: float
    notes: tuple[str, ...]

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Finding, ...]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self.findings[index]

    def __len__(self) -> int:
        return len(self.findings)

    @property
    def by_reward(self) -> dict[str | None, list[Finding]]:
        grouped: dict[str | None, list[Finding]] = {}
        for finding in self.findings:
            grouped.setdefault(finding.reward, []).append(finding)
        return grouped

    @property
    def summary(self) -> str:
        if not self.tested:
            return "No phrase could be tested: too few groups vary, or length explains all."
        return (
            f"{len(self) or 'None'} of {self.tested:,} phrases tested stood out from length, at a "
            f"false-discovery rate of {self.false_discovery_rate:.0%}."
        )

    def __str__(self) -> str:
        return noted(self.notes, "\n".join(map(str, self)), bullets([self.summary]))


def discover(record: RecordLike, false_discovery_rate: float = FALSE_DISCOVERY_RATE) -> Discovery:
    """Scan the run's words and phrases of up to three words for those being selected."""
    if not (isinstance(false_discovery_rate, float) and 0 < false_discovery_rate < 1):
        raise InputError("discover takes no features, only a false_discovery_rate such as 0.02.")
    return discover_in(load_language(record, None, "discover"), false_discovery_rate)


def discover_in(run: Run, rate: float = FALSE_DISCOVERY_RATE) -> Discovery:
    scan = Scan(run)
    findings = tuple(describe(run, pick) for pick in scan.picks(rate))
    return Discovery(findings, scan.tested, rate, tuple(run.notes))


def describe(run: Run, pick: Pick) -> Finding:
    squares = run.groups.sum(pick.own**2)
    by_group = run.groups.sum(pick.own * pick.residual)
    effect = ratio_of_sums(by_group, squares)
    by_reward = {
        name: ratio_of_sums(run.groups.sum(pick.own * part), squares)
        for name, part in run.parts.items()
    }
    counted = run.with_features({"uses": pick.counts})
    movement = move(counted, BatchMeans(counted), read_probes(run), None)["uses"]
    varies = counted.squares[:, 0] > 0
    example, phrase = _contrast(run, pick, np.where(varies, by_group * effect.value, -np.inf))
    return Finding(
        phrase,
        effect,
        main_source(by_reward, effect.value),
        by_reward,
        pick.p_value,
        _onset(run, by_group * np.sign(effect.value), squares * varies),
        movement.total,
        movement.curve,
        tuple(" ".join(variant) for variant in pick.variants[:SHOWN_VARIANTS]),
        example,
    )


def _onset(run: Run, by_group: np.ndarray, squares: np.ndarray) -> int:
    """The first step at which the phrase varied, unless a later start fits clearly better."""
    total, weight = (np.cumsum(run.batches.sum(x)[::-1])[::-1] for x in (by_group, squares))
    explained = divide(np.maximum(total, 0) ** 2, weight)
    best = int(explained.argmax())
    later = run.batches.index >= best
    misfit = by_group - later * squares * total[best] / weight[best]
    noise = np.sum(misfit**2) / weight[0]
    start = best if explained[best] - explained[0] > LATE_ONSET * noise else 0
    return int(run.steps[start + np.argmax(run.batches.sum(squares)[start:] > 0)])


def _contrast(run: Run, pick: Pick, merit: np.ndarray) -> tuple[Contrast, str]:
    """The clearest pair in the clearest group, and the phrase as it is spelled there."""
    rows = run.groups.rows(int(merit.argmax()))
    counts, advantage = pick.counts[rows], run.advantage[rows]
    order = np.lexsort((advantage * np.sign(pick.own @ pick.residual), counts))
    texts = run.rows["text"][rows].to_pylist()
    more, less = (
        Example(excerpt(texts[i], pick.phrase), float(advantage[i]), int(counts[i]))
        for i in (order[-1], order[0])
    )
    place = locate(pick.phrase, texts[order[-1]])
    spelled = texts[order[-1]][slice(*place)] if place else " ".join(pick.phrase)
    prompt, step = (run.rows[name][rows.start].as_py() for name in ("prompt", "step"))
    return Contrast(step, excerpt(prompt), more, less), " ".join(spelled.lower().split())


def excerpt(text: str, phrase: Phrase = ()) -> str:
    """The part of a long text around the phrase, or else its end, where a prompt's question is."""
    place = locate(phrase, text) if phrase else None
    start = max(0, min(place[0] - EXCERPT // 2 if place else len(text), len(text) - EXCERPT))
    stop = start + EXCERPT
    return "…" * (start > 0) + text[start:stop] + "…" * (stop < len(text))
