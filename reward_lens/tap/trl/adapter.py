"""Open a TRL run's record, and write its updates and checkpoints there."""

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from reward_lens.probe import optimizer, prober, shards
from reward_lens.record import Record
from reward_lens.record.settings import Settings
from reward_lens.recorder.alerts import Alert
from reward_lens.recorder.cores import clip_factor, joined_core
from reward_lens.recorder.language.metrics import given_rows
from reward_lens.recorder.language.recorder import LanguageRecorder
from reward_lens.recorder.options import Options
from reward_lens.recorder.session import Session, warn
from reward_lens.tap.patches import Method, Patches
from reward_lens.tap.trl import deepspeed, groups, hub, limits, settings
from reward_lens.tap.trl.batches import Batches
from reward_lens.tap.trl.digests import Digests
from reward_lens.tap.trl.loss import Use
from reward_lens.tap.trl.metrics import evaluation_rows
from reward_lens.tap.trl.probing import Probing
from reward_lens.tap.trl.team import Team


class TrlTap:
    def __init__(self, trainer: Any, options: Options) -> None:
        limits.require_rollouts(trainer)
        self.trainer, self.team = trainer, Team(trainer)
        self.warnings: list[Alert] = []
        self._step, self._engine = trainer.state.global_step, deepspeed.engine(trainer)
        digests = self.team.set_up(lambda: self._prepare(options))
        self._path, first_row = self.team.set_up(lambda: self._open(options, digests))[0]
        hub.withhold_records()
        hub.withhold_from_logs(trainer)
        self.source = (
            groups.Groups(trainer, self.team, self._store)
            if settings.is_async(trainer)
            else Batches(trainer, self.team, self.probing, self._store, first_row)
        )
        self._grad_norm: float | None = None
        self._measured: dict[str, float | None] = {}
        self._update: dict[str, Any] = {}
        self._core: dict[str, Any] = {}
        self._attached = True

        self._patches = Patches()
        self.source.attach(self._patches)
        self._patches.around(trainer, "_save_checkpoint", self._save_checkpoint)
        self._patches.around(trainer, "_run_epoch", self._run_epoch)
        self._patches.around(trainer, "_get_grad_norm", self._get_grad_norm)
        if self._engine:
            self._patches.around(self._engine, "step", self._engine_step)

    def _prepare(self, options: Options) -> tuple[str | None, str | None]:
        trainer = self.trainer
        if settings.is_async(trainer):
            groups.require_unstarted(trainer)
        shards.reshard(trainer.model)
        self.digests = Digests(trainer, options.digest_every, self.team.ranks.is_main)
        self.probing = Probing(trainer, self.digests.parameters, options.probe_every, self.team)
        return self.digests.trained(), self.digests.frozen()

    def _open(self, options: Options, digests: list[Any]) -> Any:
        if not self.team.ranks.is_main:
            return None
        trained, frozen = map(Digests.joined, zip(*digests, strict=True))
        config = settings.describe(self.trainer, self.digests.parameters) | self.probing.facts
        config["frozen_weights"] = frozen
        # No trainer uploads a name that starts with "_", with the callback or without it.
        default = Path(self.trainer.args.output_dir).absolute() / "_audit"
        session = self.team.session = Session.of_run(options, default, self._step, trained, config)
        self.recorder = LanguageRecorder.within(session, Settings.of(config), options.reactions)
        self.warnings = self.recorder.warnings
        if notice := limits.notice(self.trainer, config):
            warn(notice)
        return session.writer.path, session.rows

    def record(self) -> Record:
        return Record(self._path)

    def detach(self) -> None:
        if self._attached:
            self._attached = False
            self._patches.remove()
            self.probing.listen(False)
            self.source.flush()
            if self.team.session:
                self.recorder.stop_watching(waits=False)
                self.team.session.close()
            del self.trainer, self._engine, self.digests, self.probing, self.source

    def _store(self, *batch: Any) -> None:
        logged = self.trainer._metrics["train"]
        for name, value in self.recorder.append(*batch).items():
            logged[name].append(value)
        logged["audit/warnings"] = [len(self.warnings)]  # TRL logs each list's mean

    def _get_grad_norm(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        self._grad_norm = None if norm is None else float(norm)
        return norm

    def _engine_step(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        # DeepSpeed steps the weights and its schedule inside `backward`, ahead of any event.
        if self.team.is_recording:
            self.probing.end_pass()
            self._before_update()
        return original(*args, **kwargs)

    def on_pre_optimizer_step(self) -> None:
        if self.team.is_recording and not self._engine:
            self._before_update()

    def _before_update(self) -> None:
        own, self.source.uses, self._update, needs = self.source.uses, [], {}, None
        with self.team.guard("probe"):
            needs = self.probing.prepare()
        shared, failed = self.team.meet((own, needs))
        if not self.team.is_recording:
            return
        uses, needed = zip(*shared, strict=True)
        pieces = self._probe(own, needed, "probe" in failed)
        if session := self.team.writer:
            with self.team.recording():
                if pieces:
                    session.add_rows("probes", prober.joined(pieces))
                distinct = self.team.distinct(uses)
                use = Use.joined(list(chain(*distinct)), len(distinct))
                self._update = use.columns() | {
                    "learning_rate": optimizer.learning_rate(self.trainer.optimizer),
                    "kl_coef": settings.kl_coefficient(self.trainer),
                }
                self._measured = {"entropy": use.entropy, "kl": use.kl}
        self._core = {}
        with self.team.guard("digest"):
            self._core = self.digests.cores.before_update(self._step + 1)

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
        engine = self._engine
        limit = engine.gradient_clipping() if engine else self.trainer.args.max_grad_norm
        return clip_factor(math.nan if self._grad_norm is None else self._grad_norm, limit)

    def on_optimizer_step(self) -> None:
        if not self.team.is_recording:
            return
        self._step += 1
        skipped, core = bool(self.trainer.accelerator.optimizer_step_was_skipped), {}
        if skipped:
            self.probing.abandon()
        with self.team.guard("digest"):
            core = self._core | self.digests.cores.after_update()
        stopping = self.team.session and self.recorder.alerts.stopping
        shared, failed = self.team.meet((core, bool(stopping)))
        cores, wishes = zip(*shared, strict=True)
        if any(wishes):
            self.trainer.control.should_save = self.trainer.control.should_training_stop = True
        if "probe" in failed:
            self.probing.abandon()
        if session := self.team.writer:
            session.step = self._step
            with self.team.recording():
                update = self._update | {"step": self._step, "skipped": skipped}
                norm = self._grad_norm
                update |= {"grad_norm": norm, "clipped_grad_norm": norm and norm * self._clip}
                update |= {} if "digest" in failed else joined_core(cores)
                self.recorder.add_update(update)
                self.recorder.add_metrics(given_rows(self._step, self._measured, None))
                if stopping:
                    session.note("stopped", warning=stopping.kind)

    def on_log(self) -> None:
        if self.team.writer:
            with self.team.guard("evaluation metrics"):
                logs = self.trainer.state.log_history[-1]
                self.recorder.add_metrics(evaluation_rows(self.trainer, self._step, logs))

    def _note_weights(self, kind: str) -> None:
        if not self.team.is_recording:
            return
        digest = None
        with self.team.recording():
            digest = self.digests.trained()
        digests, _ = self.team.meet(digest)
        if session := self.team.writer:
            with self.team.recording():
                session.sync()  # so that no power cut can tear what comes before this entry
                session.note(kind, weights=Digests.joined(digests))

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
