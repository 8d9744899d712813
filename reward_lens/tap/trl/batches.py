"""Watch a trainer that samples a batch, scores it, and then trains on it."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from reward_lens.tap.patches import Method, Patches
from reward_lens.tap.trl import limits, settings
from reward_lens.tap.trl.loss import ROW_IDS, Logged, LossParts, Use
from reward_lens.tap.trl.probing import Probing
from reward_lens.tap.trl.rollouts import Generation, RolloutRows, Store
from reward_lens.tap.trl.team import Team


class Batches:
    """Gives each batch to `store`, and keeps in `uses` what each micro-batch's loss made of it."""

    def __init__(
        self, trainer: Any, team: Team, probing: Probing, store: Store, first_row: int
    ) -> None:
        self.trainer, self.team, self.probing, self._store = trainer, team, probing, store
        self.uses: list[Use] = []
        self._rows, self._next_row = RolloutRows(trainer), first_row
        self._trl_loss = limits.trl_loss(trainer)
        self._sampled_at = trainer.state.global_step
        self._sampled_kl: float | None = None
        self._generation: Generation | None = None
        self._loss: LossParts | None = None

    def attach(self, patches: Patches) -> None:
        for name, wrapper in (
            (limits.batch_method(self.trainer), self._generate_and_score),
            ("_generate", self._generate),
            ("_calculate_rewards", self._calculate_rewards),
            ("compute_loss", self._compute_loss),
            ("_get_per_token_logps_and_entropies", self._log_probabilities),
            ("get_high_entropy_mask", self._entropy_mask),
            ("training_step", self._training_step),
        ):
            if name and hasattr(self.trainer, name):
                patches.around(self.trainer, name, wrapper)

    def flush(self) -> None:
        """Each batch was stored as it came."""

    @property
    def _watching(self) -> bool:
        # Evaluation passes through the same methods.
        return bool(self.team.is_recording and self.trainer.model.training)

    def _generate(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if seen := self._generation:
            with self.team.recording():
                seen.prompt_ids = result[0]
                seen.model_masks = result[2] if len(result) > 3 else None  # only GRPO has tools
        return result

    def _calculate_rewards(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        rewards = original(*args, **kwargs)
        if seen := self._generation:
            with self.team.recording():
                seen.scored(rewards, *args, **kwargs)
        return rewards

    def _generate_and_score(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        if not self._watching:
            return original(*args, **kwargs)
        seen = self._generation = Generation()
        self.probing.listen(False)
        try:
            output = original(*args, **kwargs)
        finally:
            self._generation = None
        self.probing.listen(True)
        self._sampled_at, columns = self.trainer.state.global_step, None
        with self.team.recording():
            seen.returned(output)
            self._number(seen, output)
            self.probing.add_generation(seen)
            if settings.is_rloo(self.trainer):
                self._sampled_kl = (self.trainer._metrics["train"].get("kl") or [None])[-1]
            columns = self._rows.columns(seen, output, self.team.ranks.index)
        shared, failed = self.team.meet((columns, seen.can_be_probed))
        pieces, can_be_probed = zip(*self.team.distinct(shared), strict=True)
        if not all(can_be_probed):
            self.probing.stop()
        elif "probe" in failed:  # in an earlier micro-batch of this update
            self.probing.abandon()
        if self.team.writer:
            with self.team.recording():
                self._store(*self._rows.joined(pieces))
        return output

    def _number(self, seen: Generation, output: dict[str, Any]) -> None:
        count, ranks, copies = len(seen.token_ids), self.team.ranks, self.team.copies
        first = seen.first_row = self._next_row + count * (ranks.index // copies)
        self._next_row += count * ranks.count // copies
        if self._trl_loss:
            output[ROW_IDS] = torch.arange(first, first + count, device=output["advantages"].device)

    def _log_probabilities(self, original: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
        loss = self._loss if self._loss and not self._loss.outputs else None
        # A replay runs on the bare model, since DDP would wait for the other ranks.
        again = partial(original, self.trainer.model, *args, **kwargs)
        is_the_losses = loss and kwargs.get("compute_entropy")
        with self.probing.following(loss, again) if loss and is_the_losses else nullcontext():
            outputs = original(model, *args, **kwargs)
        if self._generation:
            self._generation.passes.append(outputs)
        elif loss and is_the_losses:
            loss.outputs = outputs
        return outputs

    def _entropy_mask(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        mask = original(*args, **kwargs)
        if self._loss and self._loss.entropy_mask is None:
            self._loss.entropy_mask = mask
        return mask

    def _compute_loss(
        self, original: Method, model: Any, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        logged = None
        if self._watching:
            with self.team.recording():
                self.probing.begin_update()
                logged = Logged(self.trainer)
                self._loss = self._trl_loss and LossParts(self.trainer, self._trl_loss, inputs)
        try:
            value = original(model, inputs, *args, **kw)
        finally:
            loss, self._loss = self._loss, None
        if logged:
            with self.team.recording():
                staleness = self.trainer.state.global_step - self._sampled_at
                use = logged.use(staleness, self._sampled_kl)
                self.uses.append(loss.weighted(use) if loss and loss.outputs else use)
        if loss:
            self.probing.add_loss(loss, value)
        return value

    def _training_step(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        with self.probing.listening() if self.team.is_recording else nullcontext():
            return original(*args, **kwargs)
