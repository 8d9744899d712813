"""A fault that was found, and its place among the others."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.slices import Slice
from reward_lens.result import Result, bullets
from reward_lens.wording.diagnoses import tell
from reward_lens.wording.remedies import Told

# Each kind's severity. A cause comes before what it may lead to.
_SEVERITY = {
    "frozen_weights": 0,
    "sampler_mismatch": 0,
    "reversed_grader": 0,
    "dead_grader": 0,
    "stopped_reward": 0,
    "diversity_collapse": 0,
    "reward_fall": 0,
    "evaluation_fall": 0,
    "overpowered": 1,
    "loose_grader": 1,
    "infinite_reward": 1,
    "missing_reward": 1,
    "rounded_updates": 1,
    "truncation": 1,
    "inert_reward": 1,
    "conflict": 1,
    "kl_spike": 1,
    "entropy_fall": 1,
    "length_drift": 1,
    "rounding_advantage": 1,
    "gradient_spike": 2,
    "tied_groups": 2,
    "length_bias": 2,
}
KINDS = tuple(_SEVERITY)


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """A fault in the training signal.

    Attributes:
        kind: The check that raised it.
        subject: The rewards, the metrics or the feature that it is about.
        facts: The numbers behind its evidence.
        trainer: Whose options its remedy may name.
        steps: The first and last at which it holds, if that is not the whole run.
        where: The slice of the data that it holds in, if that is not all of it.
        rollouts: The id of a rollout in each of the groups that show it best.
    """

    kind: str
    subject: tuple[str, ...]
    facts: Mapping[str, Any]
    trainer: str | None
    steps: tuple[int, int] | None = None
    where: Slice | None = None
    rollouts: tuple[int, ...] = ()
    _is_mild: bool = False  # it may have an innocent reading, which lowers its severity

    _sentences = ("severity", "headline", "evidence", "remedy")

    @classmethod
    def of(cls, run: Run, kind: str, *subject: str, **facts: Any) -> Diagnosis:
        return cls(kind, subject, facts, run.settings.trainer)

    def at(self, steps: tuple[int, int] | None = None, where: Slice | None = None) -> Diagnosis:
        """Narrowed to these, where it is not narrower already."""
        return replace(self, steps=self.steps or steps, where=self.where or where)

    def mild(self, is_mild: bool) -> Diagnosis:
        return replace(self, _is_mild=bool(is_mild))

    @property
    def key(self) -> object:
        """Equal for one fault that is seen twice."""
        return self.kind, frozenset(self.subject), self.where

    @property
    def severity(self) -> int:
        """0: the run is broken, whatever else is found. 1: probably wrong. 2: worth knowing."""
        return _SEVERITY[self.kind] + self._is_mild

    @property
    def told(self) -> Told:
        return tell(self.kind, self.facts, self.trainer, self.steps, self.where)

    @property
    def headline(self) -> str:
        return self.told.headline

    @property
    def evidence(self) -> str:
        return self.told.evidence

    @property
    def remedy(self) -> str:
        return self.told.remedy

    def __str__(self) -> str:
        return bullets([" ".join(self.told)])


def ordered(diagnoses: Iterable[Diagnosis]) -> tuple[Diagnosis, ...]:
    """The gravest first, and among equals the likeliest root cause."""
    return tuple(sorted(diagnoses, key=lambda d: (d.severity, KINDS.index(d.kind))))
