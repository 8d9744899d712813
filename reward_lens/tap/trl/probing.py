"""Run the probes of a TRL run when its schedule says so. Each rank scores its own rollouts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from reward_lens.probe import language, optimizer, shards, weights
from reward_lens.probe.prober import FreshBatch, Prober
from reward_lens.recorder.schedule import Every, probed_spans
from reward_lens.tap.trl import settings
from reward_lens.tap.trl.loss import LossParts, Use
from reward_lens.tap.trl.rollouts import Generation
from reward_lens.tap.trl.splitting import Split
from reward_lens.tap.trl.team import Team
from reward_lens.wording.notes import coded


class Probing:
    """Probes just before the optimiser steps, when the weights are still those that sampled.

    Whether a probe is due depends on the configuration alone, so every rank knows when to meet.
    """

    def __init__(self, trainer: Any, parameters: weights.Tensors, every: Every, team: Team) -> None:
        self.trainer, self.parameters, self.team = trainer, parameters, team
        self.prober = Prober(trainer.model, parameters)
        sampling = settings.sampling(trainer)
        no_probes = settings.why_no_probes(trainer, sampling) if every else coded("probes_off")
        self.no_budget = no_probes or settings.why_no_budget(trainer, parameters)
        self.sampler = language.Sampler(trainer.model, sampling)
        self.loss_sampler = language.Sampler(trainer.model, {"temperature": trainer.temperature})
        self.facts = {
            "sampling": sampling,
            "truncated_sampling": self.sampler.truncates,
            "no_probes": no_probes,
            "no_budget": self.no_budget,
        }

        args, state = trainer.args, trainer.state
        self._period = args.steps_per_generation * trainer.num_iterations  # in micro-batches
        updates_per_batch = max(1.0, self._period / args.gradient_accumulation_steps)
        self._last = math.ceil(state.max_steps / updates_per_batch) - 1
        self._batch = math.ceil(state.global_step / updates_per_batch)
        self._spans = probed_spans(0 if no_probes else every, self._last + 1)
        self._fresh: list[Generation] = []
        backward = getattr(trainer.accelerator.backward, "__func__", None)
        self._has_usual_backward = backward is Accelerator.backward
        self._unsplit: list[LossParts] = []
        self._completions: list[language.Completion] = []
        self._chunk_size = 0
        self._is_due = self._has_begun = self._in_span = False

    def add_generation(self, generation: Generation) -> None:
        self._fresh.append(generation)

    def begin_update(self) -> None:
        if self._has_begun:
            return
        self._has_begun, trainer = True, self.trainer
        first, count = trainer._step, trainer.current_gradient_accumulation_steps
        later = sum(micro % self._period == 0 for micro in range(first + 1, first + count))
        if not (generations := len(self._fresh) + later) or not self._spans:
            return
        batch, self._batch = self._batch, self._batch + 1
        self._is_due = batch in self._spans or batch - 1 in self._spans or batch == self._last
        self._in_span = batch in self._spans and not self.no_budget
        rollouts = generations * trainer.args.generation_batch_size
        with self.team.guard("probe"):
            self.prober.turn(trainer.state.global_step, rollouts, self._in_span)

    def add_micro_batch(self, parts: LossParts) -> None:
        if self.prober.span:
            self._unsplit.append(parts)

    @contextmanager
    def splitting(self, loss: Tensor) -> Iterator[None]:
        """Around the trainer's backward pass, give the open span each part's gradient."""
        guard, span, split = partial(self.team.guard, "probe"), self.prober.span, None
        with ExitStack() as hooks:
            if span and self._unsplit:
                with guard():
                    scaler, parts = self.trainer.accelerator.scaler, self._unsplit.pop()
                    scale = scaler.get_scale() if scaler else 1.0
                    split = Split(self.trainer.model, self.parameters, span.sketch, parts, scale)
                    if self._has_usual_backward:
                        split.overhear(loss, hooks, guard)
            yield
        if span and split:
            with guard():
                for name, gradient in split.gradients():
                    span.add_sketched(name, gradient / self.team.ranks.count)

    def prepare(self) -> None:
        """Do what must succeed on every rank before any begins its passes."""
        unsplit, self._unsplit = self._unsplit, []
        if unsplit:
            raise ValueError("the trainer did not pass its loss to accelerator.backward")
        if self._is_due:
            self._completions = [c for generation in self._fresh for c in generation.completed()]
            self._chunk_size = language.chunk_size(self._completions, self.sampler)

    def probe(self, step: int, has_failed: bool) -> dict[str, Any] | None:
        """Score this update's fresh batch, if a probe is due. Returns its row on the first rank."""
        fresh, is_due, row = self._fresh, self._is_due and not has_failed, None
        self._fresh, self._is_due, self._has_begun = [], False, False
        if is_due:
            size, scored = min(self.team.ranks.share(self._chunk_size)), None
            is_sharded = shards.are_sharded(self.parameters)
            with self.team.guard("probe"), self.team.ranks.lockstep(is_sharded):
                scored = self.prober.score(self._batch_of(fresh, size))
            has_failed = "probe" in self.team.meet(None)[1]
            if not has_failed:
                pieces = self.team.ranks.collect(scored)
                with self._accounting():
                    row = self.prober.accept(step, self.trainer.num_generations, pieces)
        if has_failed:
            self.abandon()
        if self._in_span:
            span = self.prober.span
            gradients = self.team.ranks.collect(span and span.take_gradients())
            if span and None in gradients:
                self.abandon()
            elif span:
                with self._accounting():
                    span.give_gradients(gradients)
        return row

    def add_update(self, lr: float, clip: float, use: Use) -> None:
        if span := self.prober.span:
            with self._accounting():
                inner = settings.inner_optimizer(self.trainer)
                step = optimizer.rehearse(inner, self.parameters, span.sketch)
                columns = map(torch.tensor, (use.ids, use.weights, use.advantages))
                span.add_update(step, lr, clip, *columns)

    def abandon(self) -> None:
        """Give up the budget of the current span. Movement is measured across it all the same."""
        self.prober.drop_spans()

    @contextmanager
    def _accounting(self) -> Iterator[None]:
        with self.team.guard("probe"):
            try:
                yield
            except Exception:
                self.abandon()
                raise

    def _batch_of(self, fresh: list[Generation], size: int) -> FreshBatch:
        autocast = self.trainer.accelerator.autocast
        as_sampled, as_trained = (
            language.chunks(self._completions, sampler, autocast, size)
            for sampler in (self.sampler, self.loss_sampler)
        )
        alike = self.sampler.only_temperature and (
            self.sampler.temperature == self.loss_sampler.temperature
        )
        ids = [g.first_row + row for g in fresh for row in range(len(g.token_ids))]
        return FreshBatch(ids, as_sampled, None if alike else as_trained)
