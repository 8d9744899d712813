"""One predicate's verdict."""

from dataclasses import dataclass
from typing import Literal

from reward_lens.result import Result, bullets

State = Literal["pass", "fail", "undetermined"]


@dataclass(frozen=True, repr=False)
class Verdict(Result):
    """`role` says what the measurement can show.

    An identifying one measures the predicate itself, a diagnostic one a symptom of it, and an
    operational one how the artefact performs in use.
    """

    name: str
    state: State
    estimand: str
    threshold: str
    evidence: str
    role: Literal["identifying", "diagnostic", "operational"]

    def __str__(self) -> str:
        return bullets([f"{self.name}: {self.state.upper()}. {self.evidence}"]) + (
            "\n"
            + bullets([f"Measures {self.estimand} ({self.role}). Needs {self.threshold}."], "  ")
        )
