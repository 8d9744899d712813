"""`AuditCallback`: the one line that users add to a trainer."""

import inspect
import sys
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from reward_lens.errors import InputError
from reward_lens.record import Feature, Record
from reward_lens.recorder.intended import Marks
from reward_lens.recorder.options import Options, Reaction, Reactions
from reward_lens.recorder.schedule import Every


class AuditCallback:
    """Record a TRL or Stable-Baselines3 run without changing it.

    Args:
        path: The record's folder. By default `_audit` inside TRL's `output_dir`. For SB3, `audit`
            inside its `tensorboard_log` or else the working directory.
        features: Functions from a rollout or transition to a number, evaluated and stored as the
            run goes. They can also be given later, to any analysis.
        probe_every: Probe the updates that follow every n-th fresh batch. 0 never does.
        digest_every: Digest the gradient and weights of every n-th update. 0 never does.
        on_warning: Is called with each live warning, which has a `kind`, `step` and `headline`.
        stop_when: Is too. If it returns true, training saves a checkpoint and stops.
        intended: Phrases, rewards and kinds of diagnosis that are not to be warned of.
    """

    def __init__(
        self,
        path: str | PathLike[str] | None = None,
        features: Mapping[str, Feature] | None = None,
        probe_every: Every = "auto",
        digest_every: Every = "auto",
        on_warning: Reaction = None,
        stop_when: Reaction = None,
        intended: Marks = None,
    ) -> None:
        reactions = Reactions.checked(on_warning, stop_when, intended)
        self._options = Options.checked(path, features, probe_every, digest_every, reactions)
        self._tap: Any = None

    @property
    def record(self) -> Record:
        """The record as it stands now."""
        if self._tap is None:
            raise InputError("There is no record yet. Give this callback to a trainer and train.")
        return self._tap.record()

    @property
    def warnings(self) -> list[Any]:
        """The live warnings of the latest run so far. Only the main process has any."""
        return list(getattr(self._tap, "warnings", ()))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # SB3 takes anything but a BaseCallback for a plain function. isinstance() reads this
        # first, so registering here works whichever package was imported first.
        if callbacks := sys.modules.get("stable_baselines3.common.callbacks"):
            callbacks.BaseCallback.register(AuditCallback)
        return type(self)

    def on_push_begin(self, *args: Any, **kwargs: Any) -> None:
        from reward_lens.tap.trl.hub import withhold_records

        withhold_records()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        from reward_lens.tap.trl import TrlTap

        if self._tap is not None:
            self._tap.detach()
        self._tap = TrlTap(_calling_trainer(state), self._options)

    def init_callback(self, model: Any) -> None:
        from reward_lens.tap.sb3.adapter import Sb3Tap

        if self._tap is not None:
            self._tap.detach()
        self._tap = Sb3Tap(model, self._options)

    def update_locals(self, variables: dict[str, Any]) -> None:
        self._tap.claim_step(variables)

    def on_step(self) -> bool:
        return not self._tap.alerts.stopping

    def __getattr__(self, name: str) -> Callable[..., None]:
        # Both hosts call every `on_*` event, and add new ones from time to time.
        if not name.startswith("on_"):
            raise AttributeError(f"AuditCallback has no attribute {name!r}")

        def forward(*args: Any, **kwargs: Any) -> None:
            if handler := getattr(self._tap, name, None):
                handler()

        return forward


def _calling_trainer(state: Any) -> Any:
    """Callbacks are not given their trainer, but it is on the stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if getattr(caller, "state", None) is state and hasattr(caller, "callback_handler"):
            return caller
    raise InputError("AuditCallback found no trainer. Pass it as GRPOTrainer(callbacks=[...]).")
