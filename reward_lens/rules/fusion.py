"""`fuse`: a learned shared symbolizer, one bank for each actor, and a weighted vote."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from reward_lens.errors import AuditWarning, InputError
from reward_lens.measure.features import progress
from reward_lens.rules import learning, seeds
from reward_lens.rules.actors import Actor, as_actors
from reward_lens.rules.banks import Bank, admit
from reward_lens.rules.evaluation import Returns, evaluate
from reward_lens.rules.policy import FusedPolicy
from reward_lens.rules.predicates import composition
from reward_lens.rules.symbolizers import Symbolizer
from reward_lens.rules.task import Episode, Task, random_policy, states_of
from reward_lens.rules.traces import record_episodes

CELLS, MOST_CELLS = 32, 4096
ROUNDS = 5
STEPS = 4000  # sampled from each actor, and from each round's policy
# As shares of the best actor's lead over the worst or over random actions, so they have no unit.
TEMPERATURES = (0.1, 0.02, 0.001)
MAJORITY = 0.5
FINALISTS = 6
FIRST_VALIDATION = 60  # episodes


def fuse(
    models: Any, env: Any, *, cells: int = CELLS, names: Sequence[str] | None = None
) -> FusedPolicy:
    """Turn trained policies into rule banks, and fuse the banks into one traceable policy.

    It warns unless the result is shown to be about as good as the best of the models.

    Args:
        models: One or a list or dict of: an SB3 PPO, A2C or DQN model, a (model, VecNormalize)
            pair, or a function from an observation to an action or to a score for each action.
        env: A Gymnasium environment with discrete actions, its maker, or its registered id.
        cells: The most conditions that the rules may tell apart.
        names: Of the observation's numbers, for `explain`.
    """
    task = Task(env, names)
    policy = Fusion(task, as_actors(models, task), cells).policy()
    if policy.composition.state != "pass":
        warnings.warn(f"\n{policy.composition}", AuditWarning, stacklevel=2)
    return policy


class Fusion:
    """Every choice is made on the validation seeds."""

    def __init__(self, task: Task, actors: Sequence[Actor], cells: int = CELLS) -> None:
        if type(cells) is not int or not 1 <= cells <= MOST_CELLS:
            raise InputError(f"cells is {cells!r}. Use a whole number from 1 to {MOST_CELLS}.")
        seeds.require_disjoint({})
        self.task, self.actors, self.cells = task, actors, cells
        returns = np.array([self._validate(actor).mean.value for actor in actors])
        floor = min(*returns, self._validate(random_policy(task.actions)).mean.value)
        self._standing = (returns - returns.max()) / (returns.max() - floor or 1.0)
        self.best = actors[int(returns.argmax())]

    def policy(self) -> FusedPolicy:
        task, actors = self.task, self.actors
        played = [
            task.sample(actor, seeds.block(seeds.EVIDENCE, i), STEPS)
            for i, actor in enumerate(actors)
        ]
        scored = sorted(self._drafts(), key=lambda pair: -pair[0])
        finalists = [draft for _, draft in scored[:FINALISTS]]
        for i, draft in enumerate(finalists, len(actors)):
            played.append(task.sample(draft.act, seeds.block(seeds.EVIDENCE, i), STEPS // 2))
        folder = tempfile.mkdtemp(prefix="reward-lens-")
        trace = record_episodes(Path(folder), task, played)
        weakref.finalize(trace.record, shutil.rmtree, folder, ignore_errors=True)

        def final(draft: FusedPolicy) -> FusedPolicy:
            banks = [trace.bank(actor, draft.symbolizer, "greedy", MAJORITY) for actor in actors]
            return self._voting(draft.symbolizer, banks, draft.weights)

        # Rare failures decide between finalists, so they play every validation seed and are
        # ranked by the low end of their intervals.
        policy = max(
            map(final, finalists), key=lambda p: evaluate(task, p, seeds.VALIDATION).mean.low
        )
        fused, best, random = (
            evaluate(task, each) for each in (policy, self.best, random_policy(task.actions))
        )
        policy.composition = composition(fused, self.best.name, best, random)
        policy.evidence = trace.record
        return policy

    def plain_tree(self) -> FusedPolicy:
        """A comparator: an axis-aligned tree of the same size, distilled from the best actor."""
        alone = Fusion(self.task, [self.best], self.cells)
        return max(alone._drafts(is_oblique=False), key=lambda pair: pair[0])[1]

    def _drafts(self, is_oblique: bool = True) -> Iterator[tuple[float, FusedPolicy]]:
        """DAgger: each round labels the states that the last round's policy reached."""
        task, actors = self.task, self.actors
        visited = [self._visit(actor, i) for i, actor in enumerate(actors)]
        directions = np.eye(task.width)
        if is_oblique and not task.is_discrete:
            directions = learning.logit_directions(actors, visited)
        weightings = [special.softmax(self._standing / t) for t in TEMPERATURES]
        for _ in progress(range(ROUNDS), "Learning the symbolizer"):
            states = np.concatenate(visited)
            labels = [actor(states) for actor in actors]
            symbolizer = self._fit(states, labels, directions, weightings[0])
            cells, nothing = symbolizer(states), np.zeros(len(states))
            banks = [
                Bank(
                    a.name,
                    symbolizer.hash,
                    "greedy",
                    "",
                    admit(a.name, cells, y, nothing, MAJORITY),
                )
                for a, y in zip(actors, labels, strict=True)
            ]
            drafts = [self._voting(symbolizer, banks, weights) for weights in weightings]
            distinct = {str(draft.decisions): draft for draft in reversed(drafts)}
            scored = [(self._validate(d).mean.value, d) for d in drafts if d in distinct.values()]
            yield from scored
            visited.append(self._visit(max(scored, key=lambda pair: pair[0])[1].act, len(visited)))

    def _fit(
        self,
        states: np.ndarray,
        labels: list[np.ndarray],
        directions: np.ndarray,
        weights: np.ndarray,
    ) -> Symbolizer:
        if self.task.is_discrete:
            return learning.fit_lookup(self.task, self.actors, states, weights, self.cells)
        # Half of the say is shared equally, so that a poor actor's bank is faithful too.
        say = np.sqrt(weights + 1 / len(weights))
        onehot = np.eye(self.task.actions, dtype=np.float32)
        targets = np.hstack([onehot[y] * share for y, share in zip(labels, say, strict=True)])
        return learning.fit_tree(states, targets, directions, self.cells)

    def _voting(self, symbolizer: Symbolizer, banks: Sequence[Bank], weights: Any) -> FusedPolicy:
        return FusedPolicy(symbolizer, banks, self.task.names, "vote", weights, self.best)

    def _visit(self, policy: Any, block: int) -> np.ndarray:
        episodes: list[Episode] = self.task.sample(
            policy, seeds.block(seeds.LEARNING, block), STEPS
        )
        return states_of(episodes)

    def _validate(self, policy: Any) -> Returns:
        return evaluate(self.task, policy, seeds.VALIDATION[:FIRST_VALIDATION])
