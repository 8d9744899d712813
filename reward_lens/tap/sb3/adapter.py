"""Watch a Stable-Baselines3 model. Nothing is set on the model, since `save` would pickle it."""

import atexit
import math
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from reward_lens.envs.sb3 import decisions, settings
from reward_lens.probe import weights
from reward_lens.record import Record
from reward_lens.recorder.alerts import Alert, Alerts
from reward_lens.recorder.control.optimizer_hook import Row
from reward_lens.recorder.control.recorder import Recorder
from reward_lens.recorder.control.stream import Pending
from reward_lens.recorder.options import Options
from reward_lens.tap.patches import Patches
from reward_lens.tap.sb3.envs import EnvTap
from reward_lens.tap.sb3.probing import Probing
from reward_lens.wording.notes import say

_TAPS: WeakKeyDictionary[Any, Sb3Tap] = WeakKeyDictionary()


class Sb3Tap:
    def __init__(self, model: Any, options: Options) -> None:
        if model in _TAPS:  # no event fires when training raises
            _TAPS[model].detach()
        self.model, self._is_on_policy = model, isinstance(model, OnPolicyAlgorithm)
        self._parameters = settings.named_parameters(model)
        envs, optimizers = EnvTap(model), settings.optimizers(model)
        self._probing = Probing(model, options.probe_every)
        self._recorder = recorder = Recorder(
            options,
            Path(model.tensorboard_log or ""),
            envs.env,
            envs.env.num_envs,
            settings.describe(model) | {"env": envs.identity} | self._probing.facts,
            weights.digest(self._parameters),
        )
        self.session = recorder.session
        self.alerts = Alerts(self.session, options.reactions)
        self.warnings = self.alerts.given
        self._checks_rewards = "infinite_reward" not in options.reactions.intended.marks
        self._probing.continue_from(self.session)
        self._envs, self._patches = envs, Patches()
        envs.attach(recorder, self._patches, self._detach_if_stopped)
        for name, optimizer in optimizers.items():
            before = self._before_update if self._is_on_policy else None
            recorder.watch(name, optimizer, self._parameters, before, settings.is_known(model))
        self._claimed: list[int] = []
        self._sampled_at = 0
        self._clip_fractions: list[float] | None = None
        self._learning = _frame_of("learn", sys._getframe())
        self._thread = threading.get_ident()
        _TAPS[model] = self
        atexit.register(self.detach)

    def record(self) -> Record:
        self._detach_if_stopped()
        return Record(self.session.writer.path)

    def detach(self, ended: bool = False) -> None:
        if self._recorder.is_open:
            atexit.unregister(self.detach)
            self._patches.remove()
            self._envs.drain()
            if self._envs.is_mid_step:
                with self.session.guard("recording", essential=True):
                    self.session.note("interrupted")
            self._probing.abandon()
            self._recorder.close(weights.digest(self._parameters), ended)
            del _TAPS[self.model], self.model, self._parameters, self._probing, self._envs
            self._learning = None

    def claim_step(self, variables: dict[str, Any]) -> None:
        """The latest step is the learner's. An evaluation may step the same environments."""
        self._claimed.append(self._envs.count)
        if self._checks_rewards and not math.isfinite(sum(variables["rewards"].tolist())):
            self._checks_rewards, told = False, say("not_finite", timestep=self.model.num_timesteps)
            self.alerts.give(Alert("infinite_reward", self.session.step, told, told))

    def on_rollout_start(self) -> None:
        self._claimed = []

    def on_rollout_end(self) -> None:
        recorder, session, model = self._recorder, self.session, self.model
        self._envs.drain()
        if self._is_on_policy and session.recording:
            first_row, self._sampled_at = session.rows, session.step
            with session.guard("recording", essential=True):
                claimed = [count - self._envs.count - 1 for count in self._claimed[: model.n_steps]]
                rows: list[Pending] = [s.pending[i] for s in recorder.streams for i in claimed]
                recorder.add_batch(rows, model.rollout_buffer.advantages.T.ravel().tolist())
            with session.guard("decision log"):
                for row in decisions.sampled(model, session.step):
                    recorder.add_row("decisions", row)
            try:
                if probe := self._probing.probe(session, first_row):
                    recorder.add_row("probes", probe)
            except Exception as error:
                self._probing.abandon()
                session.fault("probe", error)
        recorder.settle()

    def on_training_end(self) -> None:
        if self._is_on_policy and self.session.recording:
            with self.session.guard("decision log"):
                for row in decisions.rescored(self.model, self.session.step):
                    self._recorder.add_row("decisions", row)
        model, stopping = self.model, self.alerts.stopping
        if stopping:
            self.session.note("stopped", warning=stopping.kind)
        self.detach(ended=True)
        told = [alert.headline for alert in self.warnings]
        if stopping:
            with self.session.guard("checkpoint"):
                told.append(say("saved", file=_save_beside(self.session.writer.path, model)))
        self.session.print_summary(told)

    def _before_update(self, row: Row) -> None:
        staleness = self.session.step - self._sampled_at
        if not staleness:  # PPO appends to this list before each step
            training = _frame_of("train", sys._getframe())
            self._clip_fractions = training.f_locals.get("clip_fractions") if training else None
        row |= {
            "clip_fraction": self._clip_fractions[-1] if self._clip_fractions else None,
            "kl_coef": 0.0,
            "entropy_coef": self.model.ent_coef,
            "staleness": staleness,
        }
        self._probing.add_update(row)

    def _detach_if_stopped(self) -> None:
        frame = sys._current_frames().get(self._thread)
        while frame and frame is not self._learning:
            frame = frame.f_back
        if frame is None and self._learning:
            self.detach()


def _save_beside(record: Path, model: Any) -> Path:
    stem = f"{record}-stopped-{model.num_timesteps}"
    model.save(f"{stem}.zip")
    if normalizer := model.get_vec_normalize_env():
        normalizer.save(f"{stem}-vecnormalize.pkl")
    return Path(f"{stem}.zip")


def _frame_of(function: str, frame: FrameType | None) -> FrameType | None:
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame
