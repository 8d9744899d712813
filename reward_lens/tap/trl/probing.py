"""Run the probes of a TRL run when its schedule says so."""

import math
from typing import Any

from torch import Tensor

from reward_lens.probe import language, optimizer, weights
from reward_lens.probe.prober import FreshBatch, Prober
from reward_lens.tap.schedule import Every, probed_spans
from reward_lens.tap.trl import settings
from reward_lens.tap.trl.loss import LossParts
from reward_lens.tap.trl.rollouts import Generation


class Probing:
    """Probes just before the optimiser steps, when the weights are still those that sampled."""

    def __init__(self, trainer: Any, parameters: weights.Tensors, every: Every) -> None:
        self.trainer, self.parameters = trainer, parameters
        self.prober = Prober(trainer.model, parameters)
        sampling = settings.sampling(trainer)
        no_probes = (
            settings.why_no_probes(trainer, sampling)
            if every
            else 'The run was recorded with probe_every=0. Leave it at "auto".'
        )
        self.no_budget = no_probes or settings.why_no_budget(trainer)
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
        self._fresh: list[tuple[int, Generation]] = []
        self._due = self._begun = False

    def add_generation(self, first_row: int, generation: Generation) -> None:
        self._fresh.append((first_row, generation))

    def add_micro_batch(self, loss: LossParts) -> None:
        if not self._begun:
            self._begin_update()
        if span := self.prober.span:
            scaler = self.trainer.accelerator.scaler
            scale = scaler.get_scale() if scaler else 1.0  # or float16 gradients would underflow
            for name, output, slope in loss.cotangents():
                # Through the trainer's own graph, so that its dropout and rounding are shared.
                gradient = weights.gradients(output, self.parameters, slope * scale)
                span.add_gradient(name, gradient, scale)

    def probe(self, step: int) -> dict[str, Any] | None:
        """Score this update's fresh batch, if a probe is due. Returns its row."""
        fresh, due = self._fresh, self._due
        self._fresh, self._due, self._begun = [], False, False
        if not due:
            return None
        completions = [c for _, generation in fresh for c in _completions(generation)]
        autocast = self.trainer.accelerator.autocast
        as_sampled = language.chunks(completions, self.sampler, autocast)
        alike = self.sampler.only_temperature and (
            self.sampler.temperature == self.loss_sampler.temperature
        )
        as_trained = None if alike else language.chunks(completions, self.loss_sampler, autocast)
        size = self.trainer.num_generations
        return self.prober.probe(FreshBatch(step, fresh[0][0], size, as_sampled, as_trained))

    def add_update(self, lr: float, clip: float, *uses: Tensor) -> None:
        if span := self.prober.span:
            inner = settings.inner_optimizer(self.trainer)
            step = optimizer.rehearse(inner, self.parameters, span.sketch)
            span.add_update(step, lr, clip, *uses)

    def abandon(self) -> None:
        """Give up the budget of the current span. Movement is measured across it all the same."""
        self.prober.drop_spans()

    def _begin_update(self) -> None:
        self._begun = True
        trainer = self.trainer
        later = range(
            trainer._step + 1, trainer._step + trainer.current_gradient_accumulation_steps
        )
        generations = len(self._fresh) + sum(micro % self._period == 0 for micro in later)
        if not generations or not self._spans:
            return
        batch, self._batch = self._batch, self._batch + 1
        rollouts = generations * trainer.args.generation_batch_size
        opens = batch in self._spans
        self.prober.turn(trainer.state.global_step, rollouts, opens and not self.no_budget)
        self._due = opens or batch - 1 in self._spans or self.prober.closing or batch == self._last


def _completions(generation: Generation) -> list[language.Completion]:
    if generation.has_images:
        raise ValueError("prompts with images cannot be probed")
    masks: list[Any] = generation.model_masks or [None] * len(generation.token_ids)
    return list(map(language.Completion, generation.prompt_ids, generation.token_ids, masks))
