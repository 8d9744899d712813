"""Run the probes of a TRL run when its plan says so. Each rank scores its own rollouts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reward_lens.probe import language, optimizer, shards, weights, zero
from reward_lens.probe.prober import AddUp, Piece, Prober
from reward_lens.probe.scores import Tally
from reward_lens.probe.sheet import Sheet
from reward_lens.probe.sketch import sketch_size
from reward_lens.probe.span import KERNEL_ROWS
from reward_lens.recorder.schedule import LEAST_RESCUED, Every, plan_probes
from reward_lens.recorder.session import warn
from reward_lens.tap.trl import costs, hearing, limits, settings
from reward_lens.tap.trl.loss import LossParts, Use
from reward_lens.tap.trl.own_passes import Needs, OwnPasses
from reward_lens.tap.trl.rollouts import Generation
from reward_lens.tap.trl.team import Team
from reward_lens.wording.notes import coded, say


class Probing:
    """Listens while an update's gradient is computed, and probes just before the optimiser steps.

    Whether a probe is due depends on the configuration alone, so every rank knows when to meet.
    """

    def __init__(self, trainer: Any, parameters: weights.Tensors, every: Every, team: Team) -> None:
        self.trainer, self.parameters, self.team = trainer, parameters, team
        sampling = settings.sampling(trainer)
        no_probes = limits.why_no_probes(trainer, sampling) if every else coded("probes_off")
        self.no_budget = no_probes or limits.why_no_budget(trainer)
        self.sampler = language.Sampler(trainer.model, sampling)
        self.facts: dict[str, Any] = {
            "sampling": sampling,
            "truncated_sampling": self.sampler.truncates,
            "no_probes": no_probes,
            "no_budget": self.no_budget,
        }
        self._is_on = not no_probes
        self._is_due = self._is_riding = self._has_begun = self._in_budget = False
        self._is_pass_open = False
        self._fresh: list[Generation] = []
        self._ids: list[int] = []  # of this rank's fresh rollouts
        self._sheet: Sheet | None = None
        self._passes: OwnPasses | None = None
        self._rides: list[hearing.Ride] = []
        self._losses: list[LossParts] = []
        if not no_probes:
            with zero.shaped(trainer.model.parameters()):
                self._make_plan(every)

    def _make_plan(self, every: Every) -> None:
        trainer, parameters, team = self.trainer, self.parameters, self.team
        model, args, state = trainer.model, trainer.args, trainer.state
        self.loss_sampler = language.Sampler(model, {"temperature": trainer.temperature})
        if settings.has_candidates(trainer):
            self.sampler = self.loss_sampler
        self._alike = self.sampler.only_temperature and (
            self.sampler.temperature == self.loss_sampler.temperature
        )
        self._can_ride = bool(
            self._alike and limits.trl_loss(trainer) and settings.is_audible(trainer)
        )
        autocast = trainer.accelerator.autocast
        self.scorer = language.Scorer(model, parameters, autocast, settings.head_type(trainer))
        self._is_sharded = shards.are_sharded(parameters)

        self._period = args.steps_per_generation * trainer.num_iterations  # in micro-batches
        updates_per_batch = args.gradient_accumulation_steps / self._period
        rollouts = args.generation_batch_size * math.ceil(updates_per_batch)
        held = max(rollouts // team.ranks.count, min(rollouts, KERNEL_ROWS))
        size = sketch_size(costs.parameter_count(trainer), held)
        is_one_score = self._alike and not settings.has_absolute_positions(model)
        self.prober = Prober(parameters, size, team.ranks.index, team.ranks.count, is_one_score)
        batches = math.ceil(state.max_steps * min(1.0, updates_per_batch))
        self._batch = math.ceil(state.global_step * min(1.0, updates_per_batch))
        estimate = costs.costs(trainer, parameters, size, self._can_ride, self._alike)
        plan = plan_probes(every, batches, estimate, has_budget=not self.no_budget)
        self.plan = plan.resumed(self._batch)
        has_dropout = settings.has_dropout(model)
        self._has_both_ends = self.plan.rescued == 1 and not has_dropout
        # Gradients fill the memory by the time of a replay. But dropout's masks and the router
        # loss belong to a whole micro-batch.
        self._replayed_at_once = self.scorer.rollouts_at_once(costs.longest(trainer))
        if has_dropout or settings.has_router_loss(trainer):
            self._replayed_at_once = args.per_device_train_batch_size
        self.facts |= {"notes": [self.plan.note]} if self.plan.note else {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Around one micro-batch's forward and backward pass."""
        self._is_pass_open = True
        self.listen(True)
        try:
            yield
        finally:
            self.listen(False)
        self.end_pass()

    def end_pass(self) -> None:
        """Once a micro-batch's backward pass is over. A second call does nothing."""
        is_open, self._is_pass_open = self._is_pass_open, False
        if is_open and self._is_riding:
            rides, self._rides = self._rides, []
            gathers = self._is_sharded and self.scorer.head.is_trained
            lockstep = self.team.ranks.lockstep(True) if gathers else nullcontext()
            with self.team.guard("probe"), lockstep:
                self._finish(rides)

    def listen(self, is_on: bool) -> None:
        """The hooks are off while the trainer generates, which they would slow."""
        if self._is_on and self._can_ride:
            with self.team.guard("probe"):
                self.scorer.listener.attach() if is_on else self.scorer.listener.detach()

    def add_generation(self, generation: Generation) -> None:
        self._fresh.append(generation)
        self._ids += range(generation.first_row, generation.first_row + len(generation.token_ids))

    def begin_update(self) -> None:
        if self._has_begun or not self._is_on:
            return
        self._has_begun, trainer = True, self.trainer
        first, count = trainer._step, trainer.current_gradient_accumulation_steps
        later = sum(micro % self._period == 0 for micro in range(first + 1, first + count))
        if not (generations := len(self._fresh) + later):
            return
        batch, self._batch, plan = self._batch, self._batch + 1, self.plan
        self._is_due, self._opens = plan.is_due(batch), batch in plan.spans and not self.no_budget
        self._in_budget = batch in plan.budgeted
        self._is_riding = self._is_due and self._can_ride and not self._in_budget
        self._rescued = max(plan.rescued, LEAST_RESCUED * (batch - 1 in plan.budgeted))
        if self._in_budget or not self._can_ride:
            self._rescued = 1.0
        if self._is_due:
            rollouts = generations * trainer.args.generation_batch_size // self.team.ranks.count
            with self.team.guard("probe"):
                self._sheet = self.prober.begin(trainer.state.global_step, rollouts, self._opens)
                self._sheet.ids = self._ids

    @contextmanager
    def following(self, loss: LossParts, forward: Any) -> Iterator[None]:
        """Around the trainer's forward pass, which `forward` would repeat."""
        guard, tally = partial(self.team.guard, "probe"), None
        with guard():
            if self._in_budget:
                loss.before_forward(forward, self.parameters, self._replayed_at_once)
                self._losses.append(loss)
            elif self._is_riding and self._sheet:
                tally = Tally(len(loss.mask), self._sheet.matrices, guard)
                self._rides.append(hearing.Ride(loss, tally))
        with self.scorer.listener.following(tally) if tally else nullcontext():
            yield

    def add_loss(self, loss: LossParts, value: Tensor) -> None:
        with self.team.guard("probe"):
            if self._is_on and not loss.outputs:
                raise ValueError("the trainer did not go through TRL's loss")
            if self._rides:
                self._rides[-1].follow(value)

    def prepare(self) -> Needs | None:
        """Do what must succeed on every rank before any begins its passes."""
        if not self.is_busy:
            return None
        completions, chosen = [], np.arange(0)
        if (sheet := self._sheet) and sheet.matrices:
            completions = [c for generation in self._fresh for c in generation.completed()]
            for loss in self._losses if self._alike else ():
                sheet.expect(sheet.rows_of(loss.ids), loss.has_tokens, loss.as_sampled)
            seed = self.trainer.state.global_step * self.team.ranks.count + self.team.ranks.index
            chosen = sheet.draw_more(self._rescued, seed)
        self._passes = OwnPasses(self.scorer, self._losses, completions, chosen)
        return self._passes.needs

    def probe(self, needs: Sequence[Needs], use: Use, clip: float) -> Piece | None:
        """Make the passes that any rank `needs`, and account for this rank's part of the update."""
        assert self._passes
        piece, prober, sheet, passes = None, self.prober, self._sheet, self._passes
        passes.needs = Needs.most(needs)
        with self.team.ranks.lockstep(self._is_sharded) as add_up:
            if self._is_sharded:
                shards.reshard(self.trainer.model)
            gradients = passes.gradients(prober.sketch, sheet if self._alike else None)
            if sheet:
                piece = self._close(sheet, passes, add_up)
                prober.open(sheet, self._opens, self._in_budget)
            if span := prober.span:
                for name, gradient in gradients.items():
                    span.add_gradient(name, gradient / self.team.ranks.count)
                inner = settings.inner_optimizer(self.trainer)
                step = optimizer.rehearse(inner, self.parameters, span.sketch)
                for vector in step:
                    prober.join_shards(vector, span.sketch, add_up)
                columns = map(torch.tensor, (use.ids, use.weights, use.advantages))
                span.add_update(step, optimizer.learning_rate(inner), clip, *columns)
        return piece

    @property
    def is_busy(self) -> bool:
        """Whether this update has anything for `probe` to do. It is the same on every rank."""
        return self._is_on and (self._is_due or self.prober.span is not None)

    def end_update(self, has_failed: bool) -> None:
        if has_failed:
            self.abandon()
        elif self._is_due:
            self.prober.accept()
        self._fresh, self._ids, self._losses = [], [], []
        self._sheet = self._passes = None
        self._is_due = self._is_riding = self._has_begun = False

    def abandon(self) -> None:
        """Give up the current span. Movement is measured across it all the same."""
        if self._is_on:
            self.prober.span = self._sheet = None
            self._is_due = self._is_riding = self._in_budget = False
            self._rides, self._losses = [], []

    def stop(self) -> None:
        """For good, on every rank together."""
        if self._is_on:
            self.listen(False)
            self.abandon()
            self._is_on = False
            if session := self.team.writer:
                session.note("unprobed")
                warn(say("unprobed", step=session.step))

    def _finish(self, rides: list[hearing.Ride]) -> None:
        if not (self._sheet and rides):  # the other ranks must learn of it, or they would wait
            raise ValueError("the trainer's pass could not be followed")
        for ride in rides:
            rows, are_sound = self._sheet.rows_of(ride.loss.ids), ride.finish(self.scorer)
            self._sheet.put_trained(rows, ride.tally, are_sound, ride.loss.as_sampled)

    def _close(self, sheet: Sheet, passes: OwnPasses, add_up: AddUp) -> Piece | None:
        """Complete the sheet, and end there the span that began at the last probe."""
        prober, ranks = self.prober, self.team.ranks
        if self._alike:
            passes.score_chosen(sheet, self.sampler, list(sheet.matrices))
        else:  # the kernel's columns are the loss's scores, and its rows the sampler's
            for sketch in sheet.matrices:
                sampler = self.loss_sampler if sketch is prober.sketch else self.sampler
                passes.score_chosen(sheet, sampler, [sketch])
        if not (mark := prober.mark):
            return None
        at_start = None
        if self._has_both_ends and prober.can_rewind:
            with prober.rewound():
                at_start = passes.score_all(self.sampler, mark.sketch)
        first = sheet.ids[0] - ranks.index * len(self._fresh[0].token_ids)
        size = self.trainer.num_generations
        count = min(len(sheet.ids) * ranks.count, max(1, KERNEL_ROWS // size) * size)
        return prober.close(sheet, at_start, range(first, first + count), add_up)
