"""Which rewards check the answer, and which judge it, going by their names and their scores."""

import re
from typing import NamedTuple, Self

import numpy as np

from reward_lens.measure.frame.answers import ANSWER, is_named_as_gold
from reward_lens.measure.frame.blocks import prefixed
from reward_lens.measure.frame.run import Run
from reward_lens.record.schema import KL_PENALTY

FOLLOWS = 0.8  # the correlation with giving the gold answer that shows a reward to check it
_CHECKS = re.compile("(?i)correct|accura|verif|exact|solved|pass(ed|es|_|$)")
_JUDGES = re.compile("(?i)judge|llm|grader|rubric|prefer|helpful|quality|model|(^|_)rm(_|$)")


class Roles(NamedTuple):
    """Rewards by name.

    Attributes:
        order: All, with those that others may track first.
        of_answers: Those that check the answer.
        checks: Those too that check the format, or that only pass or fail.
    """

    order: list[str]
    of_answers: list[str]
    checks: list[str]

    @classmethod
    def of(cls, run: Run) -> Self:
        scores = dict(zip(run.rewards, run.scores.T, strict=True))
        scores.pop(KL_PENALTY, None)
        levels = {name: len(np.unique(each[~np.isnan(each)])) for name, each in scores.items()}
        plain = [name for name in scores if not _JUDGES.search(name)]
        of_answers = [n for n in plain if _CHECKS.search(n) or _follows_gold(run, scores[n])]
        checks = [n for n in plain if n in of_answers or is_of_format(n) or levels[n] <= 2]
        order = sorted(scores, key=lambda n: (n not in of_answers, n not in checks, levels[n]))
        return cls(order, of_answers, checks)

    @property
    def vouching(self) -> list[str]:
        """The best evidence of which answers were right."""
        return self.of_answers or [name for name in self.checks if not is_of_format(name)]


def is_of_format(reward: str | None) -> bool:
    return "format" in str(reward).lower()


def _follows_gold(run: Run, scores: np.ndarray) -> bool:
    for column, flags in prefixed(run.rows, ANSWER).items():
        alike_missing = scores + 0 * flags, flags + 0 * scores
        both = run.groups.centre(np.column_stack(alike_missing))
        size = np.linalg.norm(both, axis=0).prod()
        if is_named_as_gold(column) and both.prod(1).sum() > FOLLOWS * size:
            return True
    return False
