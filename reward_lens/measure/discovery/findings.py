"""The results of discovery: what each reward pays for, and what could have been missed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, overload

import pyarrow as pa

from reward_lens.measure.discovery.behaviours import Behaviour
from reward_lens.measure.frame.slices import Slice
from reward_lens.measure.movement.curve import Curve
from reward_lens.result import Result, arrow_table, bullets, noted
from reward_lens.stats.estimates import UNKNOWN, Estimate
from reward_lens.wording import findings as wording


@dataclass(frozen=True)
class Example:
    """A rollout. Long texts are cut to the part that matters, and `uses` is the feature's value."""

    id: int
    step: int
    prompt: str
    text: str
    score: float
    advantage: float
    uses: int


@dataclass(frozen=True)
class Contrast:
    """Two completions of one prompt: one with the behaviour, and one without."""

    step: int
    prompt: str
    more: Example
    less: Example


@dataclass(frozen=True)
class Spread:
    """The share of completions with the behaviour, in the first steps, overall and in the last."""

    first: float
    overall: float
    last: float
    is_clear: bool  # whether the first and the last differ by more than chance


@dataclass(frozen=True, repr=False)
class Finding(Result):
    """A behaviour that a reward pays for or penalises, at equal length.

    Attributes:
        feature: 1 for any rollout that shows the behaviour, and 0 for one that does not.
        phrase: The phrase, or else a short label.
        reward: None if the record has only advantages.
        expected: Whether this is the reward doing its job, as in favouring right answers.
        pay: What the behaviour adds to the reward's score, where and while it is paid.
        per_use: Whether `pay` and `effect` are for each use of the phrase.
        effect: What it adds to the advantage there, and `by_reward` each reward's part of that.
        where: The slice of the data that it holds in, if it does not hold in all.
        began: The step from which it was paid, and `ended` the last, if it stopped.
        moved: The change in its share of all completions over the run.
        p_value: Before the correction for the number of tests.
        variants: Other phrases that mark it.
    """

    feature: Behaviour
    phrase: str
    reward: str | None
    expected: bool
    pay: Estimate
    per_use: bool
    effect: Estimate
    by_reward: Mapping[str, Estimate]
    p_value: float
    where: Slice | None
    began: int
    ended: int | None
    spread: Spread
    moved: Estimate
    curve: Curve
    variants: tuple[str, ...]
    example: Contrast
    examples: tuple[Example, ...]

    _sentences = ("kind", "headline", "evidence", "rollouts")
    kind: ClassVar[str] = "finding"  # as a diagnosis has one

    @property
    def rollouts(self) -> tuple[int, ...]:
        return tuple(example.id for example in self.examples)

    @property
    def headline(self) -> str:
        return wording.headline(self)

    @property
    def evidence(self) -> str:
        return wording.evidence(self)

    def __str__(self) -> str:
        shown = wording.contrast(self.example)
        return bullets([f"{self.headline} {self.evidence}"]) + "\n" + bullets(shown, "    ")


@dataclass(frozen=True, repr=False)
class Discovery(Result, Sequence[Finding]):
    """The findings, the likeliest flaw first and the expected ones last.

    Attributes:
        tested: How many phrases, forms and shapes were tried.
        detectable: For each reward, the bonus for a tenth of the completions that would be found
            nine times in ten.
    """

    findings: tuple[Finding, ...]
    rollouts: int
    tested: int
    detectable: Mapping[str | None, float]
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
    def unexpected(self) -> list[Finding]:
        return [finding for finding in self if not finding.expected]

    @property
    def summary(self) -> str:
        """The expected findings in a line, and how large a bonus could have been missed."""
        return wording.summary(self)

    def __str__(self) -> str:
        return noted(self.notes, "\n".join(map(str, self.unexpected)), bullets([self.summary]))

    def to_table(self) -> pa.Table:
        estimates = dict.fromkeys(("pay", "effect", "moved"), UNKNOWN)
        blank = dict.fromkeys(("phrase", "reward", "expected", "p_value", "began", "ended"))
        rows = [
            {name: getattr(f, name) for name in blank | estimates}
            | {"where": f.where and str(f.where)}
            for f in self
        ]
        return arrow_table(rows, blank | estimates | {"where": None})
