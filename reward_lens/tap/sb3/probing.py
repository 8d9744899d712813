"""Run the probes of a PPO or A2C run when its schedule says so."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from reward_lens.envs.sb3 import settings
from reward_lens.probe import optimizer, passes, weights
from reward_lens.probe.control import ControlProber
from reward_lens.recorder.control.optimizer_hook import Row
from reward_lens.recorder.schedule import Every, probed_spans, sparse_spans
from reward_lens.recorder.session import Session
from reward_lens.tap.patches import Patches
from reward_lens.wording.notes import Coded, coded

TRANSITIONS_PER_PROBE = 256
_PROBERS: WeakKeyDictionary[Any, tuple[Any, ControlProber]] = WeakKeyDictionary()


class Probing:
    """Probes as a rollout ends, when the weights are still those that sampled it."""

    def __init__(self, model: Any, every: Every) -> None:
        self.model = model
        self._patches = Patches()
        self._spans: set[int] | range = range(0)
        self._stride = self._batch = 0
        no_probes = no_budget = _why_no_probes(model, every)
        if not no_probes:
            self._parameters = weights.trainable(model.policy)
            self._prober = ControlProber(self._parameters)
            self._size = model.n_steps * model.n_envs
            batches = math.ceil((model._total_timesteps - model.num_timesteps) / self._size)
            self._last = batches - 1
            self._stride = math.ceil(TRANSITIONS_PER_PROBE / self._size)
            self._stride = self._stride if every == "auto" else min(every, self._stride)
            self._spans, no_budget = _budgeted_spans(model, every, batches)
        self.facts = {"no_probes": no_probes, "no_budget": no_budget}

    def continue_from(self, session: Session) -> None:
        """Take over the prober of this model's last `learn()`, so that no update falls in a gap."""
        if self._stride:
            path, earlier = _PROBERS.get(self.model, (None, self._prober))
            if session.step and path == session.writer.path and earlier.step <= session.step:
                self._prober = earlier
            _PROBERS[self.model] = session.writer.path, self._prober

    def probe(self, session: Session, first_row: int) -> Row | None:
        batch, self._batch = self._batch, self._batch + 1
        self._patches.remove()
        if not self._stride:
            return None
        opens = batch in self._spans
        if not (opens or self._prober.span or batch % self._stride == 0 or batch == self._last):
            return None
        with passes.borrowed(self.model.policy, self._parameters):
            row = self._prober.probe(session.step, first_row, self._size, self._scorer(), opens)
        if opens:
            self._watch_updates(session, first_row)
        return row

    def add_update(self, row: Row) -> None:
        if self._stride and (span := self._prober.span):
            ids = torch.from_numpy(self._indices)
            uniform = torch.full(ids.shape, 1 / len(ids))
            step = optimizer.rehearse(self.model.policy.optimizer, self._parameters, span.sketch)
            clip = row["clipped_grad_norm"] / row["grad_norm"] if row["grad_norm"] else 1.0
            uses = (span.ids[ids], uniform, self._advantages[ids])
            span.add_update(step, row["learning_rate"], clip, *uses)
            row |= {"rollout_ids": uses[0].tolist(), "loss_weights": uniform.tolist()}

    def abandon(self) -> None:
        self._patches.remove()
        if self._stride:
            self._prober.span = None

    def _scorer(self) -> Callable[[slice], Tensor]:
        """log π of the buffer's decisions, in the order in which training numbers them."""
        buffer, policy = self.model.rollout_buffer, self.model.policy
        seen = buffer.observations
        parts = seen if isinstance(seen, dict) else {None: seen}
        flat = {key: buffer.swap_and_flatten(values) for key, values in parts.items()}
        actions = torch.tensor(buffer.swap_and_flatten(buffer.actions), dtype=torch.float32)
        actions = actions.reshape(-1, *self.model.action_space.shape)

        def log_probabilities(rows: slice) -> Tensor:
            chosen: Any = {key: values[rows] for key, values in flat.items()}
            tensors = obs_as_tensor(chosen.get(None, chosen), policy.device)
            return policy.get_distribution(tensors).log_prob(actions[rows].to(policy.device))

        return log_probabilities

    def _watch_updates(self, session: Session, first_row: int) -> None:
        model = self.model
        self._advantages = self._standardised(
            torch.tensor(model.rollout_buffer.advantages.T).ravel()
        )

        def get_samples(original: Callable[..., Any], indices: np.ndarray, *args: Any) -> Any:
            self._indices, self._samples = indices, original(indices, *args)
            return self._samples

        def evaluate_actions(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            try:
                self._split(partial(original, *args, **kwargs))
            except Exception as error:
                self._prober.span = None
                session.fault("probe", error)
            return original(*args, **kwargs)

        self._patches.around(model.rollout_buffer, "_get_samples", get_samples)
        self._patches.around(model.policy, "evaluate_actions", evaluate_actions)

    def _split(self, forward: Callable[[], Any]) -> None:
        """Give each part of the loss a graph of its own. All draw the dropout that SB3 will."""
        done: set[str] = set()
        is_whole = False
        while not is_whole:
            with passes.borrowed(self.model.policy, self._parameters):
                parts = self._loss_parts(*forward())
                name = min(parts.keys() - done)
                self._prober.add_loss(name, parts[name])
            done.add(name)
            is_whole = done >= parts.keys()

    def _standardised(self, advantages: Tensor) -> Tensor:
        if not self.model.normalize_advantage or len(advantages) < 2:
            return advantages
        return (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    def _loss_parts(self, values: Tensor, log_prob: Tensor, entropy: Any) -> dict[str, Tensor]:
        """SB3 computes its loss inline, so it is restated here. Closure tests the restatement."""
        model, samples, values = self.model, self._samples, values.flatten()
        advantages = self._standardised(samples.advantages)
        parts = {"plain": -(advantages * log_prob).mean()}
        if settings.algorithm(model) == "PPO":
            progress, ratio = (
                model._current_progress_remaining,
                (log_prob - samples.old_log_prob).exp(),
            )
            limit = model.clip_range(progress)
            excess = (advantages * (ratio - ratio.clamp(1 - limit, 1 + limit))).clamp(min=0)
            parts["plain"] = -(advantages * ratio).mean()
            if excess.any():
                parts["clip"] = (advantages * ratio * (excess > 0)).mean()
            if model.clip_range_vf is not None:
                limit = model.clip_range_vf(progress)
                values = samples.old_values + (values - samples.old_values).clamp(-limit, limit)
        if model.ent_coef:
            parts["entropy"] = -model.ent_coef * (-log_prob if entropy is None else entropy).mean()
        return parts | {"value": model.vf_coef * (samples.returns - values).square().mean()}


def _why_no_probes(model: Any, every: Every) -> Coded | None:
    if (name := settings.algorithm(model)) not in ("PPO", "A2C"):
        return coded("other_algorithm", name=name)
    if model.n_steps * model.n_envs < 2:
        return coded("lone_transition")
    if model.use_sde:
        return coded("state_noise")
    return None if every else coded("probes_off")


def _budgeted_spans(
    model: Any, every: Every, batches: int
) -> tuple[set[int] | range, Coded | None]:
    if reason := optimizer.why_unknown(model.policy.optimizer):
        return range(0), reason
    if every != "auto" or settings.algorithm(model) == "A2C":
        return probed_spans(every, batches), None
    spans = sparse_spans(batches)
    return spans, None if spans else coded("short_ppo")
