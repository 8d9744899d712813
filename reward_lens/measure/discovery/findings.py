"""Find the words and short phrases that the reward is selecting, with no features given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import pyarrow as pa

from reward_lens.measure.discovery.phrases import Counts, locate
from reward_lens.measure.discovery.scan import Pick, Scan
from reward_lens.measure.frame.blocks import excerpt
from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.curve import Curve
from reward_lens.measure.movement.routes import FeatureMovement
from reward_lens.measure.movement.totals import move
from reward_lens.measure.selection.differential import main_source
from reward_lens.result import Result, arrow_table, bullets, noted
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.estimates import UNKNOWN, Estimate, ratio_of_sums
from reward_lens.wording import findings as wording

FALSE_DISCOVERY_RATE = 0.02
SHOWN_VARIANTS = 5
LATE_ONSET = 12.0  # the rise in χ² that a later start must bring

Fetch = Callable[[np.ndarray], pa.Table]  # from ids to those rollouts


@dataclass(frozen=True)
class Example:
    text: str
    advantage: float
    uses: int
    id: int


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
        ended: The last step of its stretch, if the settings changed after it.
        moved: The change in uses per completion over the run.
        variants: Phrases that stood out only through this one.
    """

    phrase: str
    effect: Estimate
    reward: str | None
    by_reward: Mapping[str, Estimate]
    p_value: float
    began: int
    ended: int | None
    moved: Estimate
    curve: Curve
    variants: tuple[str, ...]
    example: Contrast

    @property
    def headline(self) -> str:
        return wording.headline(self)

    @property
    def evidence(self) -> str:
        return wording.evidence(self)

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
    def families(self) -> list[list[Finding]]:
        """The findings that share a reward and a stretch."""
        keys = dict.fromkeys((finding.reward, finding.ended) for finding in self)
        return [[f for f in self if (f.reward, f.ended) == key] for key in keys]

    @property
    def summary(self) -> str:
        return wording.summary(self)

    def __str__(self) -> str:
        return noted(self.notes, "\n".join(map(str, self)), bullets([self.summary]))

    def to_table(self) -> pa.Table:
        names = ("phrase", "reward", "effect", "p_value", "began", "ended", "moved")
        rows = [{name: getattr(finding, name) for name in names} for finding in self]
        blank = dict.fromkeys(names) | dict.fromkeys(("effect", "moved"), UNKNOWN)
        return arrow_table(rows or [blank])[: len(rows)]


def discover_in(
    run: Run, counts: Counts, fetch: Fetch, rate: float, tested: int | None = None
) -> Discovery:
    """Scan each stretch under its own settings, the latest first. They share the error rate."""
    findings, most_tested = [], 0
    for stretch, own in reversed(run.by_stretch):
        scan = Scan(own, counts.within(stretch.rows), tested)
        ended = None if stretch.stop == run.steps[-1] else stretch.stop
        for pick in scan.picks(rate / len(run.stretches)):
            uses = counts.matrix[:, [pick.column]].toarray()[:, 0].astype(np.float64)
            findings.append(describe(own, pick, fetch, movement_of(run, uses), ended))
        most_tested = max(most_tested, scan.tested)
    return Discovery(tuple(findings), most_tested, rate, tuple(run.notes))


def movement_of(run: Run, uses: np.ndarray) -> FeatureMovement:
    counted = run.with_features({"uses": uses})
    return move(counted, BatchMeans(counted), run.probes)["uses"]


def describe(
    run: Run, pick: Pick, fetch: Fetch, movement: FeatureMovement, ended: int | None = None
) -> Finding:
    squares = run.groups.sum(pick.own**2)
    by_group = run.groups.sum(pick.own * pick.residual)
    effect = ratio_of_sums(by_group, squares)
    by_reward = {
        name: ratio_of_sums(run.groups.sum(pick.own * part), squares)
        for name, part in run.parts.items()
    }
    varies = run.groups.any(run.groups.centre(pick.counts) != 0)
    merit = np.where(varies, by_group * effect.value, -np.inf)
    example, phrase = _contrast(run, pick, int(merit.argmax()), fetch)
    return Finding(
        phrase=phrase,
        effect=effect,
        reward=main_source(by_reward, effect.value),
        by_reward=by_reward,
        p_value=pick.p_value,
        began=_onset(run, by_group * np.sign(effect.value), squares * varies),
        ended=ended,
        moved=movement.total,
        curve=movement.curve,
        variants=tuple(" ".join(variant) for variant in pick.variants[:SHOWN_VARIANTS]),
        example=example,
    )


def _onset(run: Run, by_group: np.ndarray, squares: np.ndarray) -> int:
    """The first step at which the phrase varied, unless a later start fits clearly better."""
    total, weight = (np.cumsum(run.by_step.sum(x)[::-1])[::-1] for x in (by_group, squares))
    explained = divide(np.maximum(total, 0) ** 2, weight)
    best = int(explained.argmax())
    later = run.by_step.index >= best
    misfit = by_group - later * squares * total[best] / weight[best]
    noise = np.sum(misfit**2) / weight[0]
    start = best if explained[best] - explained[0] > LATE_ONSET * noise else 0
    return int(run.steps[start + np.argmax(run.by_step.sum(squares)[start:] > 0)])


def _contrast(run: Run, pick: Pick, group: int, fetch: Fetch) -> tuple[Contrast, str]:
    """The clearest pair in a group, and the phrase as it is spelled there."""
    rows = run.groups.rows(group)
    merit = run.advantage[rows] * np.sign(pick.own @ pick.residual)
    pair = rows.start + np.lexsort((merit, pick.counts[rows]))[[-1, 0]]
    stored = fetch(run.ids[pair]).select(["id", "text"]).to_pylist()
    places = [locate(pick.phrase, row["text"]) for row in stored]
    more, less = (
        Example(
            text=excerpt(row["text"], place[0] if place else None),
            advantage=float(run.advantage[at]),
            uses=int(pick.counts[at]),
            id=row["id"],
        )
        for row, place, at in zip(stored, places, pair, strict=True)
    )
    spelled = stored[0]["text"][slice(*places[0])] if places[0] else " ".join(pick.phrase)
    step, prompt = (run.rows[name][rows.start].as_py() for name in ("step", "prompt"))
    return Contrast(step, prompt, more, less), " ".join(spelled.lower().split())
