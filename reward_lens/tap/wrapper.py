"""`AuditWrapper`: the audit for a hand-written training loop."""

import weakref
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from reward_lens.envs.identity import identify
from reward_lens.errors import InputError
from reward_lens.record import Feature, Record
from reward_lens.recorder.control.recorder import Recorder
from reward_lens.recorder.options import Options
from reward_lens.recorder.schedule import Every
from reward_lens.wording.notes import coded

LONGEST_BATCH = 100_000
NO_PROBES = coded("own_loop")


class AuditWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Record every reset and step of `env`, and every step of the optimisers given to `watch`.

    Close it, or use it in a `with` block, to finish the record. The arguments are those of
    `AuditCallback`.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        path: str | PathLike[str] | None = None,
        features: Mapping[str, Feature] | None = None,
        digest_every: Every = "auto",
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"AuditWrapper wraps one gymnasium.Env, not a {type(env).__name__}.")
        super().__init__(env)
        config = {
            "host": "gymnasium",
            "env": identify(str(env), env.spec),
            "no_probes": NO_PROBES,
            "no_budget": NO_PROBES,
        }
        options = Options.checked(path, features, 0, digest_every)
        self._recorder = Recorder(options, Path(), env, 1, config)
        self._session, (self._stream,) = self._recorder.session, self._recorder.streams
        self._is_seeded = False
        weakref.finalize(self, self._recorder.close, ended=False)

    @property
    def record(self) -> Record:
        """The record as it stands now. It is whole once this is closed."""
        return Record(self._session.writer.path)

    def watch(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
        """Record each step of `optimizer`. `model` holds its parameters and gives their names."""
        recorder, named = self._recorder, dict(model.named_parameters())
        name = f"optimizer_{len(recorder.hooks)}"
        recorder.watch(name, optimizer, named, lambda _: recorder.settle())

    def add_advantages(self, advantages: Any) -> None:
        """Give the advantages of the latest transitions, in order, before the optimiser steps."""
        values = torch.as_tensor(advantages).detach().cpu().double().ravel().tolist()
        waiting = self._stream.pending
        if not self._session.recording:
            return
        if not 0 < len(values) <= len(waiting):
            raise InputError(
                f"Got {len(values)} advantages for the {len(waiting)} transitions since the last "
                "update. Give one for each, before optimizer.step()."
            )
        self._recorder.add_batch(waiting[-len(values) :], values)
        self._recorder.settle()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        with self._session.guard("recording", essential=True):
            if seed is None and not self._is_seeded:
                seed = self.env.np_random_seed  # Gymnasium drew one of its own
            self._stream.reset(result[0], seed)
            self._is_seeded = True
        return result

    def step(self, action: Any) -> Any:
        given = action if np.isscalar(action) else np.array(action)  # the env may change it
        result = self.env.step(action)
        if self._session.recording:
            try:
                self._stream.step(self._session.step, given, *result[:4])
            except Exception as error:
                self._session.fault("recording", error, essential=True)
            if len(self._stream.pending) > LONGEST_BATCH:
                self._recorder.settle()
        return result

    def close(self) -> None:
        self._recorder.close()
        super().close()

    def __exit__(self, kind: Any, *_: Any) -> Any:
        self._recorder.close(ended=kind is None)
        return super().__exit__()
