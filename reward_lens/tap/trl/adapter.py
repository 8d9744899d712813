"""Watch a TRL trainer through wrappers on its methods, and write what passes to the record."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from reward_lens.probe import optimizer, prober, shards, weights
from reward_lens.record import Record
from reward_lens.record.schema import SAMPLER_COLUMNS
from reward_lens.record.settings import Settings
from reward_lens.recorder.cores import Cores, clip_factor, joined_core
from reward_lens.recorder.language.examiner import Alert
from reward_lens.recorder.language.metrics import given_rows
from reward_lens.recorder.language.recorder import LanguageRecorder
from reward_lens.recorder.options import Options
from reward_lens.recorder.schedule import digest_stride
from reward_lens.recorder.session import Session
from reward_lens.tap.patches import Patches
from reward_lens.tap.trl import hub, settings
from reward_lens.tap.trl.loss import ROW_IDS, LossParts, Use
from reward_lens.tap.trl.metrics import evaluation_rows
from reward_lens.tap.trl.probing import Probing
from reward_lens.tap.trl.rollouts import Generation, RolloutRows
from reward_lens.tap.trl.team import Team

Method = Callable[..., Any]


class TrlTap:
    def __init__(self, trainer: Any, options: Options) -> None:
        settings.require_tappable(trainer)
        self.trainer, self.team = trainer, Team(trainer.accelerator)
        self.warnings: list[Alert] = []
        self._step = self._sampled_at = trainer.state.global_step
        digests = self.team.set_up(lambda: self._prepare(options))
        opened = self.team.set_up(lambda: self._open(options, digests))
        self._path, self._next_row = opened[0]
        hub.withhold_records()
        hub.withhold_from_logs(trainer)
        self._generation: Generation | None = None
        self._loss: LossParts | None = None
        self._uses: list[Use] = []
        self._grad_norm = math.nan
        self._sampled_kl: float | None = None
        self._measured: dict[str, float | None] = {}
        self._update: dict[str, Any] = {}
        self._core: dict[str, Any] = {}
        self._attached = True

        self._patches = Patches()
        for owner, name, wrapper in (
            (trainer, "_generate", self._generate),
            (trainer, "_calculate_rewards", self._calculate_rewards),
            (trainer, "_generate_and_score_completions", self._generate_and_score),
            (trainer, "compute_loss", self._compute_loss),
            (trainer, "_get_per_token_logps_and_entropies", self._log_probabilities),
            (trainer, "_save_checkpoint", self._save_checkpoint),
            (trainer, "_run_epoch", self._run_epoch),
            (trainer, "training_step", self._training_step),
            (trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm),
        ):
            self._patches.around(owner, name, wrapper)
        if not settings.is_rloo(trainer):
            self._patches.around(trainer, "get_high_entropy_mask", self._entropy_mask)

    def _prepare(self, options: Options) -> tuple[str | None, str | None]:
        trainer = self.trainer
        shards.reshard(trainer.model)
        self.parameters = weights.trainable(trainer.model)
        # Under FSDP2 each rank holds a part of the weights. Otherwise the first speaks for all.
        self._holds_weights = self.team.ranks.is_main or shards.are_sharded(self.parameters)
        stride = digest_stride(options.digest_every, weights.size(self.parameters))
        stride *= self._holds_weights and not settings.why_opaque(trainer)
        self.cores = Cores(self.parameters, stride, trainer.state.max_steps)
        self.probing = Probing(trainer, self.parameters, options.probe_every, self.team)
        self.rows = RolloutRows(trainer)
        frozen = weights.others(trainer.model, self.parameters)
        return self._digest(self.parameters), self._digest(frozen)

    def _open(self, options: Options, digests: list[Any]) -> Any:
        if not self.team.ranks.is_main:
            return None
        trained, frozen = map(weights.joined, zip(*digests, strict=True))
        config = settings.describe(self.trainer, self.parameters) | self.probing.facts
        config["frozen_weights"] = frozen
        # No trainer uploads a name that starts with "_", with the callback or without it.
        default = Path(self.trainer.args.output_dir).absolute() / "_audit"
        session = self.team.session = Session.of_run(options, default, self._step, trained, config)
        self.recorder = LanguageRecorder.within(session, Settings.of(config), options.on_warning)
        self.warnings = self.recorder.warnings
        return session.writer.path, session.rows

    def _digest(self, tensors: weights.Tensors) -> str | None:
        return weights.digest(tensors) if self._holds_weights else None

    def record(self) -> Record:
        return Record(self._path)

    def detach(self) -> None:
        if self._attached:
            self._attached = False
            self._patches.remove()
            self.probing.listen(False)
            if self.team.session:
                self.recorder.stop_watching(waits=False)
                self.team.session.close()
            del self.trainer, self.parameters, self.cores, self.probing, self.rows

    @property
    def _watching(self) -> bool:
        # Evaluation passes through the same methods.
        return bool(self.team.is_recording and self.trainer.model.training)

    def _recording(self) -> Any:
        return self.team.guard("recording", essential=True)

    def _generate(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if seen := self._generation:
            with self._recording():
                seen.prompt_ids = result[0]
                seen.model_masks = None if settings.is_rloo(self.trainer) else result[2]
        return result

    def _calculate_rewards(
        self,
        original: Method,
        inputs: Any,
        prompts: Any,
        completions: Any,
        completion_ids_list: Any,
    ) -> Any:
        rewards = original(inputs, prompts, completions, completion_ids_list)
        if seen := self._generation:
            seen.inputs, seen.prompts, seen.completions = inputs, prompts, completions
            seen.token_ids, seen.rewards = completion_ids_list, rewards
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
        ranks, columns, self._sampled_at = self.team.ranks, None, self._step
        with self._recording():
            count, device = len(seen.token_ids), output["advantages"].device
            first, self._next_row = self._next_row, self._next_row + count * ranks.count
            seen.first_row, seen.has_images = first + count * ranks.index, "images" in output
            output[ROW_IDS] = torch.arange(seen.first_row, seen.first_row + count, device=device)
            seen.candidates = output.get("sampling_mask")
            self.probing.add_generation(seen)
            if settings.is_rloo(self.trainer):
                self._sampled_kl = (self.trainer._metrics["train"].get("kl") or [None])[-1]
            columns = self.rows.columns(seen, output, ranks.index)
        pieces, failed = self.team.meet(columns)
        if "probe" in failed:  # in an earlier micro-batch of this update
            self.probing.abandon()
        if self.team.writer:
            with self._recording():
                logged = self.trainer._metrics["train"]
                for name, value in self.recorder.append(*self.rows.joined(pieces)).items():
                    logged[name].append(value)
                logged["audit/warnings"] = [len(self.warnings)]  # TRL logs each list's mean
        return output

    def _log_probabilities(self, original: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
        loss = self._loss if self._loss and not self._loss.outputs else None
        # A replay runs on the bare model, since DDP would wait for the other ranks.
        again = partial(original, self.trainer.model, *args, **kwargs)
        is_the_losses = loss and kwargs.get("compute_entropy")
        with self.probing.following(loss, again) if loss and is_the_losses else nullcontext():
            outputs = original(model, *args, **kwargs)
        if self._generation:
            self._generation.log_probabilities.append(outputs[0])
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
        if self._watching:
            with self._recording():
                self.probing.begin_update()
                self._loss = LossParts(self.trainer, inputs)
        try:
            value = original(model, inputs, *args, **kw)
        finally:
            loss, self._loss = self._loss, None
        if loss:
            with self._recording():
                self._uses.append(loss.use(self._step - self._sampled_at, self._sampled_kl))
            self.probing.add_loss(value)
        return value

    def _training_step(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        with self.probing.listening() if self.team.is_recording else nullcontext():
            return original(*args, **kwargs)

    def _clip_grad_norm(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        self._grad_norm = math.nan if norm is None else float(norm)
        return norm

    def on_pre_optimizer_step(self) -> None:
        if not self.team.is_recording:
            return
        own, self._uses, self._update, needs = self._uses, [], {}, None
        with self.team.guard("probe"):
            needs = self.probing.prepare()
        shared, failed = self.team.meet((own, needs))
        if not self.team.is_recording:
            return
        uses, needed = zip(*shared, strict=True)
        pieces = self._probe(own, needed, "probe" in failed)
        if session := self.team.writer:
            with self._recording():
                if pieces:
                    session.add_rows("probes", prober.joined(pieces))
                use = Use.joined(list(chain(*uses)), len(uses))
                self._update = self._describe_update(use)
                self._measured = {"entropy": use.entropy, "kl": use.kl}
        self._core = {}
        with self.team.guard("digest"):
            self._core = self.cores.before_update(self._step + 1)

    def _probe(self, own: list[Use], needs: Sequence[Any], has_failed: bool) -> list[Any]:
        """Every rank's piece of the probe's row, if a span ends at this update."""
        piece = None
        pieces: list[Any] = []
        if self.probing.is_busy and not has_failed:
            with self.team.guard("probe"):
                piece = self.probing.probe(needs, Use.joined(own, len(needs)), self._clip)
            pieces, failed = self.team.meet(piece)
            has_failed = "probe" in failed
        self.probing.end_update(has_failed)
        return [] if has_failed or not piece else pieces

    @property
    def _clip(self) -> float:
        return clip_factor(self._grad_norm, self.trainer.args.max_grad_norm)

    def _describe_update(self, use: Use) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "learning_rate": optimizer.learning_rate(trainer.optimizer),
            "grad_norm": self._grad_norm,
            "clipped_grad_norm": self._grad_norm * self._clip,
            "clip_fraction": use.clip_fraction,
            "kl_coef": 0.0 if settings.is_rloo(trainer) else trainer.beta,
            "entropy_coef": use.entropy_coef,
            "staleness": use.staleness,
            "rollout_ids": use.ids,
            "loss_weights": use.weights,
            **dict(zip(SAMPLER_COLUMNS, use.sampler, strict=False)),
        }

    def on_optimizer_step(self) -> None:
        if not self.team.is_recording:
            return
        self._step += 1
        skipped, core = bool(self.trainer.accelerator.optimizer_step_was_skipped), {}
        if skipped:
            self.probing.abandon()
        with self.team.guard("digest"):
            core = self._core | self.cores.after_update()
        cores, failed = self.team.meet(core)
        if "probe" in failed:
            self.probing.abandon()
        if session := self.team.writer:
            session.step = self._step
            with self._recording():
                update = self._update | {"step": self._step, "skipped": skipped}
                update |= {} if "digest" in failed else joined_core(cores)
                self.recorder.add_update(update)
                self.recorder.add_metrics(given_rows(self._step, self._measured, None))

    def on_log(self) -> None:
        if self.team.writer:
            with self.team.guard("evaluation metrics"):
                logs = self.trainer.state.log_history[-1]
                self.recorder.add_metrics(evaluation_rows(self.trainer, self._step, logs))

    def _note_weights(self, kind: str) -> None:
        if not self.team.is_recording:
            return
        digest = None
        with self._recording():
            digest = self._digest(self.parameters)
        digests, _ = self.team.meet(digest)
        if session := self.team.writer:
            with self._recording():
                session.sync()  # so that no power cut can tear what comes before this entry
                session.note(kind, weights=weights.joined(digests))

    def _save_checkpoint(self, original: Method, model: Any, trial: Any) -> Any:
        # Written first, so that any checkpoint which exists can be found again on resume.
        self._note_weights("weights")
        result = original(model, trial)
        if self.team.is_recording:
            self.team.meet(None)  # so that every rank has written its shards
        if session := self.team.writer:
            with self.team.guard("checkpoint anchor"):
                folder = Path(self.trainer._get_output_dir(trial=trial))
                session.anchor(folder / f"checkpoint-{self._step}")
        return result

    def _run_epoch(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        # No event fires when training raises, and the record must be released for a resume.
        try:
            return original(*args, **kwargs)
        except BaseException:
            self.detach()
            raise

    def on_train_end(self) -> None:
        if self.team.session:
            self.recorder.stop_watching()
        self._note_weights("end")
        self.detach()
        self.team.ranks.share(None)  # so that any rank may read the finished record
        if session := self.team.session:
            session.print_summary(alert.headline for alert in self.warnings)
