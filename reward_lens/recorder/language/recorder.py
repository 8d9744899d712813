"""`LanguageRecorder`: group, redact, write and watch the rollouts of any trainer."""

import json
import weakref
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.record import Feature, Record, Rollout
from reward_lens.record.redaction import redact_rollouts
from reward_lens.record.rollout import check_features
from reward_lens.record.schema import METRICS, REWARD, ROLLOUTS, WEIGHT
from reward_lens.record.settings import Settings
from reward_lens.recorder import resuming
from reward_lens.recorder.alerts import Alert, Alerts
from reward_lens.recorder.intended import Marks
from reward_lens.recorder.language import given
from reward_lens.recorder.language.logged import batch_metrics
from reward_lens.recorder.language.messages import LARGEST_DATUM, word_columns
from reward_lens.recorder.language.metrics import Row, given_rows
from reward_lens.recorder.language.watch import Watch
from reward_lens.recorder.options import UNREACTIVE, Reaction, Reactions
from reward_lens.recorder.session import Session, warn
from reward_lens.stats.advantage import GRPO, advantage_parts
from reward_lens.stats.groups import Groups, together
from reward_lens.wording.notes import say


class LanguageRecorder:
    """Record any training loop's rollouts. Close it, or use it in a `with` block.

    Args:
        path: A new or empty folder for the record.
        on_warning: Is called with each live warning, which has a `kind`, `step` and `headline`.
        features: Functions from a rollout to a number, evaluated and stored as the run goes.
        resume_at: Go on with the record at `path`, if there is one, from this step. What it holds
            from that step on stays as an abandoned branch.
        intended: Phrases, rewards and kinds of diagnosis that are not to be warned of.
    """

    _watcher: Watch | None

    def __init__(
        self,
        path: str | PathLike[str],
        on_warning: Reaction = None,
        *,
        features: Mapping[str, Feature] | None = None,
        resume_at: int | None = None,
        intended: Marks = None,
    ) -> None:
        reactions = Reactions.checked(on_warning, None, intended)
        path, features = Path(path).expanduser().absolute(), check_features(features)
        step = 0 if resume_at is None else _checked_step("resume_at", resume_at, 0)
        point = None if resume_at is None else resuming.before_step(path, step)
        session = Session(point or path, features, step, {"config": {"host": "recorder"}})
        self._begin(session, Settings(), reactions)
        self._release = weakref.finalize(self, session.close)

    @classmethod
    def within(
        cls, session: Session, settings: Settings | None, reactions: Reactions = UNREACTIVE
    ) -> Self:
        """For an adapter, which opens and closes the session. Only `settings` turn on warnings."""
        recorder = cls.__new__(cls)
        recorder._begin(session, settings, reactions)
        return recorder

    @property
    def record(self) -> Record:
        """The record as it stands now."""
        return Record(self.session.writer.path)

    @property
    def warnings(self) -> list[Alert]:
        """The live warnings so far."""
        return self.alerts.given

    def add(
        self,
        step: int,
        prompts: Any,
        completions: Any,
        rewards: Mapping[str, Any],
        groups: Any = None,
        advantages: Any = None,
        data: Any = None,
        token_ids: Any = None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """Record one batch. Lists, arrays and tensors all serve, with a value for each completion.

        Args:
            step: The updates that had finished when the batch was sampled.
            prompts, completions: Texts, or chats as lists of messages.
            rewards: Each reward function's scores, with None where it gave none.
            groups: Ids shared by the completions that were compared. By default, their prompts.
            advantages: The trainer's own. By default GRPO's, the group's z-score of the reward.
            data: Dataset columns, as a dict of columns or a dict for each completion.
            token_ids: Each completion's, without padding.
            weights: Of the rewards in their sum. By default 1.
        """
        self._require_open()
        step = _checked_step("step", step, self.session.step)
        completions = given.words("completions", completions)
        if not (count := len(completions)):
            return
        prompts, scores = given.words("prompts", prompts, count), given.scores(rewards, count)
        weighted = given.weights(weights, scores)
        labels = prompts if groups is None else given.listed("groups", groups, count)
        order, index = together(map(_key, labels))
        columns: dict[str, Any] = word_columns(prompts, completions, given.rows(data, count))
        columns |= {REWARD + name: values for name, values in scores.items()}
        columns |= {WEIGHT + name: [weight] * count for name, weight in weighted.items()}
        if token_ids is not None:
            ids = given.token_ids(token_ids, count)
            columns |= {"token_ids": ids, "tokens": list(map(len, ids))}
        if advantages is not None:
            columns["advantage"] = np.nan_to_num(given.numbers("advantages", advantages, count))
        dropped = columns.pop("dropped")
        columns = {name: [column[row] for row in order] for name, column in columns.items()}
        if advantages is None:
            matrix = np.column_stack(list(scores.values()))[order]
            matrix[np.isinf(matrix)] = np.nan
            grouping = Groups(index), Groups(np.zeros(count))
            parts = advantage_parts(matrix, np.array([*weighted.values()]), *grouping, GRPO)
            columns["advantage"] = parts.sum(1)
        self.session.step = step
        self.append(columns | {"dropped": dropped}, index)

    def log(
        self,
        step: int,
        *,
        entropy: Any = None,
        kl: Any = None,
        grad_norm: Any = None,
        clip_fraction: Any = None,
        evaluation: Mapping[str, Any] | None = None,
    ) -> None:
        """Record whichever of these the loop knows at a step, each as a number or a tensor.

        Args:
            entropy, kl: Means over tokens, in nats. The KL is to the reference policy.
            grad_norm: Before any clipping.
            clip_fraction: The share of tokens whose probability ratio was clipped.
            evaluation: Held-out results by name. Higher is taken to be better, unless the name has
                a word such as loss, error or length.
        """
        self._require_open()
        own = {"entropy": entropy, "kl": kl, "grad_norm": grad_norm, "clip_fraction": clip_fraction}
        self.add_metrics(given_rows(_checked_step("step", step, 0), own, evaluation))

    def append(
        self,
        columns: Mapping[str, Any],
        groups: np.ndarray,
        spelled: Mapping[str, Sequence[str]] | None = None,
        is_whole_batch: bool = True,
    ) -> dict[str, float]:
        """For adapters: store columns of the rollouts table at the session's step. Returns metrics.

        Args:
            columns: With `dropped` as `word_columns` gives it.
            groups: Each row's, counted from 0 and in order.
            spelled: For a column of token ids, the text that each row's ids decode to.
            is_whole_batch: False if the next rows were scored together with these.
        """
        session, count = self.session, len(groups)
        numbering = {
            "id": session.rows + np.arange(count),
            "step": np.full(count, session.step),
            "batch": np.full(count, session.batches),
            "group": session.groups + groups,
        }
        rows = _as_rows({**columns, **numbering})
        if spelled or session.features or self._watcher:  # they see text before the writer does
            rows = session.with_features(redact_rollouts(rows, spelled), Rollout)
        self._name_dropped(columns["dropped"])
        session.append("rollouts", session.step, rows, numbered=count)
        session.rows += count
        session.groups += int(groups[-1]) + 1
        session.batches += is_whole_batch
        if not self._watcher:
            return {}
        metrics = {}
        with session.guard("live analysis"):
            self._watcher.add_rollouts(rows)
            metrics = batch_metrics(rows)
        self._warn(self._watcher)
        return metrics

    def add_update(self, row: dict[str, Any]) -> None:
        """For adapters: store a row of the updates table."""
        self.session.add_rows("updates", row)
        if self._watcher:
            self._watcher.add_update(row)

    def stop_watching(self, waits: bool = True) -> None:
        """For adapters: give the warnings of the batches that are still being examined."""
        watch, self._watcher = self._watcher, None
        if watch:
            watch.close(waits)
            self._warn(watch)

    def add_metrics(self, rows: list[Row]) -> None:
        """For adapters: store rows of the metrics table, all of one step."""
        if rows:
            step = max(self.session.step, rows[0]["step"])  # an evaluation may come in late
            self.session.append("metrics", step, pa.RecordBatch.from_pylist(rows, METRICS))
            if self._watcher:
                self._watcher.history.add(rows)

    def close(self, has_ended: bool = True) -> None:
        """Waits for the batches that are still being examined, unless the run was cut short."""
        if self._release.alive:
            self.stop_watching(waits=has_ended)
            if has_ended:
                self.session.note("end")
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(has_ended=kind is None)

    def _begin(self, session: Session, settings: Settings | None, reactions: Reactions) -> None:
        self.session, self.alerts = session, Alerts(session, reactions)
        self._watcher = Watch(settings, reactions.intended) if settings else None
        self._dropped: set[str] = set()

    def _require_open(self) -> None:
        if not self._release.alive:
            raise InputError("This recorder is closed. To go on, open another with resume_at=.")

    def _name_dropped(self, columns: Sequence[str]) -> None:
        for column in columns:
            if column not in self._dropped:
                self._dropped.add(column)
                self.session.note("dropped", column=column, limit=LARGEST_DATUM)
                if self._watcher:
                    warn(say("dropped", column=column, limit=LARGEST_DATUM))

    def _warn(self, watch: Watch) -> None:
        with self.session.guard("live analysis"):
            for alert in watch.ready():
                self.alerts.give(alert)


def _as_rows(columns: Mapping[str, Any]) -> pa.RecordBatch:
    """NaN is stored as null, and a column that is not given as all nulls."""
    count = len(columns["id"])
    extra = (name for name in columns if "/" in name)
    schema = pa.schema([*ROLLOUTS, *(pa.field(name, pa.float64()) for name in extra)])
    try:
        arrays = [
            pa.array(columns[field.name], field.type, from_pandas=True)
            if field.name in columns
            else pa.nulls(count, field.type)
            for field in schema
        ]
    except UnicodeError:
        raise InputError("A prompt or completion holds text that is not Unicode.") from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _key(label: Any) -> Hashable:
    label = _plain(label)
    return label if isinstance(label, Hashable) else json.dumps(label, sort_keys=True, default=repr)


def _checked_step(name: str, step: Any, least: int) -> int:
    step = _plain(step)
    if not isinstance(step, Integral) or not least <= int(step) < 2**53:
        raise InputError(f"{name} is {step!r}. It must be a whole number from {least} on.")
    return int(step)
