"""Live warnings, and what the user's own functions make of them."""

from dataclasses import dataclass, field
from typing import Any

from reward_lens.recorder.options import Reactions
from reward_lens.recorder.session import Session, warn


@dataclass(frozen=True)
class Alert:
    """A live warning of `cause`. `kind` is "finding" or a diagnosis's, `step` its last batch's."""

    kind: str
    step: int
    headline: str
    message: str
    cause: Any = field(default=None, repr=False)


class Alerts:
    """The warnings `given` so far. Training should stop once one of them is `stopping`."""

    def __init__(self, session: Session, reactions: Reactions) -> None:
        self._session, self._reactions = session, reactions
        self.given: list[Alert] = []
        self.stopping: Alert | None = None

    def give(self, alert: Alert) -> None:
        on_warning, stop_when, _ = self._reactions
        self.given.append(alert)
        warn(f"Step {alert.step}: {alert.message}")
        if on_warning:
            with self._session.guard("call of on_warning"):
                on_warning(alert)
        if stop_when and not self.stopping:
            with self._session.guard("call of stop_when"):
                self.stopping = alert if stop_when(alert) else None
