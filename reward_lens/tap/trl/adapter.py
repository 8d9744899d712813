"""Watch a `GRPOTrainer` through wrappers on its methods, and write what passes to the record."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from reward_lens.probe import optimizer, weights
from reward_lens.record import Record
from reward_lens.tap.cores import Cores, clip_factor
from reward_lens.tap.options import Options
from reward_lens.tap.patches import Patches
from reward_lens.tap.schedule import digest_stride
from reward_lens.tap.session import Session, warn
from reward_lens.tap.trl import settings
from reward_lens.tap.trl.loss import LossParts
from reward_lens.tap.trl.probing import Probing
from reward_lens.tap.trl.rollouts import Generation, RolloutRows
from reward_lens.tap.watch import Watch

# Added to the trainer's batch, this tensor follows its rows through shuffling and splitting.
ROW_IDS = "audit_row_ids"
Method = Callable[..., Any]


class Use(NamedTuple):
    """One micro-batch's rollouts, as the loss weighted them."""

    ids: Tensor
    weights: Tensor
    advantages: Tensor


class TrlTap:
    def __init__(self, trainer: Any, options: Options) -> None:
        settings.require_tappable(trainer)
        self.trainer = trainer
        self.parameters = weights.trainable(trainer.model)
        stride = digest_stride(options.digest_every, weights.size(self.parameters))
        self.cores = Cores(self.parameters, stride, trainer.state.max_steps)
        self.probing = Probing(trainer, self.parameters, options.probe_every)
        self.rows = RolloutRows(trainer)
        config = settings.describe(trainer, self.parameters) | self.probing.facts
        self.watch = Watch(config)
        self.session = Session(
            options.path or Path(trainer.args.output_dir).absolute() / "audit",
            options.path is None,
            options.features,
            trainer.state.global_step,
            weights.digest(self.parameters),
            config,
        )
        self._generation = Generation()
        self._loss: LossParts | None = None
        self._uses: list[Use] = []
        self._clip_fractions: list[float] = []
        self._grad_norm = math.nan
        self._sampled_at = 0
        self._update: dict[str, Any] = {}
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
            (trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm),
        ):
            self._patches.around(owner, name, wrapper)

    def detach(self) -> None:
        if self._attached:
            self._attached = False
            self._patches.remove()
            self.session.close()
            del self.trainer, self.parameters, self.cores, self.probing, self.rows

    def record(self) -> Record:
        return Record(self.session.writer.path)

    @property
    def _watching(self) -> bool:
        # Evaluation passes through the same methods.
        return self.session.recording and self.trainer.model.training

    def _recording(self) -> Any:
        return self.session.guard("recording", essential=True)

    @contextmanager
    def _probing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.probing.abandon()
            self.session.fault("probe", error)

    def _generate(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._watching:
            with self._recording():
                self._generation = Generation(prompt_ids=result[0], model_masks=result[2])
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
        if self._watching:
            seen = self._generation
            seen.inputs, seen.prompts, seen.completions = inputs, prompts, completions
            seen.token_ids, seen.rewards = completion_ids_list, rewards
        return rewards

    def _generate_and_score(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if self._watching:
            with self._recording():
                session, seen, first = self.session, self._generation, self.session.rows
                seen.has_images = "images" in output
                rows = self.rows.build(seen, output, session)
                rows = session.add_rollouts(rows, rows.num_rows // self.trainer.num_generations)
                self.probing.add_generation(first, seen)
                self._sampled_at = session.step
                device = output["advantages"].device
                output[ROW_IDS] = torch.arange(first, session.rows, device=device)
                with session.guard("live analysis"):
                    self._report_live(rows)
        return output

    def _report_live(self, rows: pa.RecordBatch) -> None:
        for name, value in self.watch.add_rollouts(rows).items():
            self.trainer._metrics["train"][name].append(value)
        for message in self.watch.new_warnings():
            warn(f"Step {self.session.step}: {message}")

    def _log_probabilities(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        if self._loss and not self._loss.outputs and outputs[1] is not None:
            self._loss.outputs = outputs
        return outputs

    def _compute_loss(
        self, original: Method, model: Any, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        if self._watching:
            with self._recording():
                self._loss = LossParts(self.trainer, inputs)
        try:
            value = original(model, inputs, *args, **kw)
        finally:
            loss, self._loss = self._loss, None
        if loss:
            with self._recording():
                self._add_micro_batch(loss)
            with self._probing():
                self.probing.add_micro_batch(loss)
        return value

    def _add_micro_batch(self, loss: LossParts) -> None:
        columns = (loss.inputs[ROW_IDS], loss.rollout_weights(), loss.inputs["advantages"])
        self._uses.append(Use(*(column.detach().cpu() for column in columns)))
        metrics = self.trainer._metrics["train"]
        fractions = metrics.get("clip_ratio/region_mean") or metrics.get("cispo_clip_ratio") or []
        self._clip_fractions += fractions[-1:]
        staleness = max(self._update.get("staleness", 0), self.session.step - self._sampled_at)
        self._update = {"staleness": staleness, "entropy_coef": loss.entropy_coef}

    def _clip_grad_norm(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        self._grad_norm = math.nan if norm is None else float(norm)
        return norm

    def on_pre_optimizer_step(self) -> None:
        if not self.session.recording:
            return
        with self._recording():
            use = Use(*map(torch.cat, zip(*self._uses, strict=True)))
            lr = optimizer.learning_rate(self.trainer.optimizer)
            clip = clip_factor(self._grad_norm, self.trainer.args.max_grad_norm)
            fractions = self._clip_fractions
            self._update |= {
                "learning_rate": lr,
                "grad_norm": self._grad_norm,
                "clipped_grad_norm": self._grad_norm * clip,
                "clip_fraction": sum(fractions) / len(fractions) if fractions else None,
                "kl_coef": self.trainer.beta,
                "rollout_ids": use.ids.tolist(),
                "loss_weights": use.weights.tolist(),
            }
            self._uses, self._clip_fractions, row = [], [], None
            with self._probing():
                row = self.probing.probe(self.session.step)
                self.probing.add_update(lr, clip, *use)
            if row:
                self.session.add_rows("probes", row)
            with self.session.guard("digest"):
                self._update |= self.cores.before_update(self.session.step + 1)

    def on_optimizer_step(self) -> None:
        if not self.session.recording:
            return
        update, self._update = self._update, {}
        self.session.step += 1
        with self.session.guard("digest"):
            update |= self.cores.after_update()
        with self._recording():
            skipped = bool(self.trainer.accelerator.optimizer_step_was_skipped)
            if skipped:
                self.probing.abandon()
            update |= {"step": self.session.step, "skipped": skipped}
            self.session.add_rows("updates", update)
            self.watch.add_update(update)

    def _save_checkpoint(self, original: Method, model: Any, trial: Any) -> Any:
        session = self.session
        # Written first, so that any checkpoint which exists can be found again on resume.
        if session.recording:
            with self._recording():
                session.writer.note(
                    "weights", session.step, weights=weights.digest(self.parameters)
                )
        result = original(model, trial)
        if session.recording:
            with session.guard("checkpoint anchor"):
                folder = Path(self.trainer._get_output_dir(trial=trial))
                session.anchor(folder / f"checkpoint-{session.step}")
        return result

    def _run_epoch(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        # No event fires when training raises, and the record must be released for a resume.
        try:
            return original(*args, **kwargs)
        except BaseException:
            self.detach()
            raise

    def on_train_end(self) -> None:
        session = self.session
        if session.recording:
            with self._recording():
                session.writer.note("end", session.step, weights=weights.digest(self.parameters))
        self.detach()
        session.print_summary(self.watch.warnings.values())
