"""Check that a checkpoint holds weights which the ledger binds, and makes the logged decisions."""

import math
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pyarrow.compute as pc

from reward_lens.errors import InputError
from reward_lens.record import Record
from reward_lens.record.transition import matrix
from reward_lens.result import Result

TOLERANCE = 1e-4  # in log-probability, for a change of batch size or device


@dataclass(frozen=True, repr=False)
class Binding(Result):
    """`step` is None if the weights match no digest. `error` is the largest in log-probability."""

    ok: bool
    step: int | None
    decisions: int = 0
    error: float = math.nan

    def __str__(self) -> str:
        if self.step is None:
            return "The checkpoint's weights are NOT those of any digested step of this run."
        bound = f"The checkpoint holds the weights of step {self.step}"
        if not self.decisions:
            return f"{bound}. No probabilities were logged at that step, so none are checked."
        verb = "and reproduces" if self.ok else "but DOES NOT reproduce"
        return (
            f"{bound}, {verb} the probabilities of {self.decisions} logged decision(s). "
            f"The largest error in log-probability is {self.error:.2g}."
        )


def check_binding(record: Record, checkpoint: Any) -> Binding:
    """`checkpoint` is an SB3 model or its file, or the torch module of a hand-written loop."""
    if record.config["host"] != "sb3":
        if not hasattr(checkpoint, "named_parameters"):
            raise InputError("For a hand-written loop, pass the torch module itself, in Python.")
        step = _bound_step(record, dict(checkpoint.named_parameters()))
        return Binding(step is not None, step)

    from reward_lens.envs.sb3 import decisions, settings
    from reward_lens.envs.sb3.loading import load

    is_file = isinstance(checkpoint, str | PathLike)
    model = load(checkpoint) if is_file else checkpoint
    if not hasattr(model, "policy"):
        raise InputError(f"checkpoint is a {type(model).__name__}. Pass an SB3 model or its file.")
    step = _bound_step(record, settings.named_parameters(model))
    logged = record.table("decisions").filter(pc.field("step") == (-1 if step is None else step))
    if not logged.num_rows:
        return Binding(step is not None, step)
    found = decisions.log_probabilities(model, matrix(logged["input"]), matrix(logged["action"]))
    error = float(np.abs(found - logged["log_probability"].to_numpy()).max())
    return Binding(error <= TOLERANCE * max(1, np.abs(found).max().item()), step, len(found), error)


def _bound_step(record: Record, named: Any) -> int | None:
    """The last step at which every optimiser's parameters had these values."""
    from reward_lens.probe.weights import digest

    notes, updates = record.events("optimizer"), record.updates
    steps = updates["step"].to_numpy()
    holds = np.full(max(steps, default=0) + 1, bool(notes))
    for name, parameters in {note["name"]: note["parameters"] for note in notes}.items():
        if not set(parameters) <= set(named):
            return None
        wanted = digest({key: named[key] for key in parameters})
        own = updates.filter(pc.field("optimizer") == name)
        own_steps = own["step"].to_numpy()
        before, after = (
            pc.equal(own[column], wanted).fill_null(False).to_numpy()
            for column in ("weights_before", "weights_after")
        )
        # One flag for each stretch between two of this optimiser's steps.
        stretches = np.append(before, False) | np.append(False, after)
        noted = [n["step"] for n in notes if n["name"] == name and n["weights"] == wanted]
        stretches[np.searchsorted(own_steps, noted, "right")] = True
        holds &= stretches[np.searchsorted(own_steps, np.arange(len(holds)), "right")]
    return int(np.flatnonzero(holds)[-1]) if holds.any() else None
