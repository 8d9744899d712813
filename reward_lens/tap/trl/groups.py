"""Watch AsyncGRPO, whose groups are sampled and scored in another process while it trains."""

import pickle
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.tap.patches import Method, Patches
from reward_lens.tap.trl import settings
from reward_lens.tap.trl.loss import Logged, Use
from reward_lens.tap.trl.rollouts import RolloutRows, Store, reward_columns
from reward_lens.tap.trl.scorer import Group, Parcel, reporting_loop
from reward_lens.tap.trl.team import Team

MOST_HELD = 64  # groups, so that a trainer that waits on nothing but ties is still warned


def require_unstarted(trainer: Any) -> None:
    if trainer.rollout_worker and trainer.rollout_worker._process:
        raise InputError(
            "AuditCallback must start before this trainer's rollout worker does. "
            "Pass it as AsyncGRPOTrainer(callbacks=[...]), and not to add_callback."
        )


class Groups:
    """Gives `store` the groups that reached the trainer before each update, as one batch.

    Only the first rank has the queue, so it speaks for all.
    """

    def __init__(self, trainer: Any, team: Team, store: Store) -> None:
        self.trainer, self.team, self._store = trainer, team, store
        self.uses: list[Use] = []
        self._rows = RolloutRows(trainer)
        self._arrived: list[Group] = []
        self._versions: dict[int, int] = {}  # of each recent group
        self._synced_at: dict[int, int] = {}  # the step of each version
        self._has_own_rewards = False

    def attach(self, patches: Patches) -> None:
        patches.around(self.trainer, "compute_loss", self._compute_loss)
        if worker := self.trainer.rollout_worker:
            patches.around(worker, "_loop_cls", reporting_loop)
            patches.around(worker.rollout_buffer, "get", self._get)
            patches.around(self.trainer, "get_batch_samples", self._get_batch_samples)

    def flush(self) -> None:
        arrived, self._arrived = self._arrived, []
        if arrived and self.team.writer:
            with self.team.recording():
                # A column for rewards that rollouts bring with them comes last, used or not.
                own = (np.isnan(group.generation.rewards[-1]).all() for group in arrived)
                self._has_own_rewards |= not all(own)
                self._store(*self._rows.joined(list(map(self._columns, arrived))))

    def _columns(self, group: Group) -> dict[str, list[Any]]:
        kept = slice(None if self._has_own_rewards else -1)
        names, scores = settings.distinct(group.reward_names), group.generation.rewards.tolist()
        columns = self._rows.words(group.generation)
        columns["masked"], columns["advantage"] = group.masked, group.advantages
        return columns | reward_columns(names[kept], scores[kept], [1.0] * len(names[kept]))

    def _get(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        parcel = original(*args, **kwargs)
        if not isinstance(parcel, Parcel):
            return parcel
        if self.team.writer:
            with self.team.recording():
                if isinstance(parcel.group, str):
                    raise RuntimeError(parcel.group)
                self._arrived.append(group := pickle.loads(parcel.group))
                self._versions[group.id] = group.version
        if len(self._arrived) >= MOST_HELD:
            self.flush()
        return parcel.item

    def _get_batch_samples(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        with self.team.recording():
            self._synced_at.setdefault(trainer.model_version, trainer.state.global_step)
            # Older samples are dropped, but for those of the batch that was fetched ahead.
            oldest = trainer.model_version - trainer.args.max_staleness - 2
            self._versions = {id: v for id, v in self._versions.items() if v >= oldest}
        batches = original(*args, **kwargs)
        self.flush()
        return batches

    def _compute_loss(
        self, original: Method, model: Any, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        logged = Logged(self.trainer)
        value = original(model, inputs, *args, **kw)
        if self.team.is_recording and self.trainer.model.training:
            with self.team.recording():
                self.uses.append(logged.use(self._staleness(inputs)))
        return value

    def _staleness(self, inputs: Any) -> int | None:
        groups = inputs["global_group_ids"][0].tolist()
        steps: list[Any] = [self._synced_at.get(self._versions.get(id, -1)) for id in groups]
        return None if None in steps else self.trainer.state.global_step - min(steps)
