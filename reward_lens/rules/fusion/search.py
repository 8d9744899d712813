"""`fuse`: a learned shared symbolizer, one bank for each actor, and a weighted vote."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from reward_lens.errors import AuditWarning, InputError
from reward_lens.progress import progress
from reward_lens.rules.auditing.predicates import composition
from reward_lens.rules.episodes import seeds
from reward_lens.rules.episodes.actors import Actor, as_actors
from reward_lens.rules.episodes.evaluation import Returns, evaluate
from reward_lens.rules.episodes.task import Episode, Task, random_policy, states_of
from reward_lens.rules.episodes.traces import Trace, record_episodes
from reward_lens.rules.fusion import learning
from reward_lens.rules.policy.banks import LEAST_SUPPORT, Bank, admit
from reward_lens.rules.policy.fused import FusedPolicy
from reward_lens.rules.policy.symbolizers import Symbolizer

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
    policy = Fusion(task, as_actors(models, task), cells).run().policy
    if policy.composition.state != "pass":
        warnings.warn(f"\n{policy.composition}", AuditWarning, stacklevel=2)
    return policy


class Fused(NamedTuple):
    """The policy, the evidence that its rules cite, and the returns behind its verdict."""

    policy: FusedPolicy
    evidence: Trace
    returns: Returns
    best: Returns
    random: Returns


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

    def run(self) -> Fused:
        task, actors = self.task, self.actors
        played = [
            task.sample(actor, seeds.block(seeds.EVIDENCE, i), STEPS)
            for i, actor in enumerate(actors)
        ]
        studied: list[Episode] = []
        drafts = self._drafts(actors, self._standing, studied, is_oblique=True)
        scored = sorted(drafts, key=lambda pair: -pair[0])
        finalists = [draft for _, draft in scored[:FINALISTS]]
        for i, draft in enumerate(finalists, len(actors)):
            played.append(task.sample(draft.act, seeds.block(seeds.EVIDENCE, i), STEPS // 2))
        symbolizers = [draft.symbolizer for draft in finalists]
        played.append(_filling(symbolizers, [each for some in played for each in some], studied))
        folder = tempfile.mkdtemp(prefix="reward-lens-")
        trace = record_episodes(Path(folder), task, played)
        weakref.finalize(trace.record, shutil.rmtree, folder, ignore_errors=True)

        by_actor = [trace.banks(a, symbolizers, "greedy", self._least(a)) for a in actors]
        finals = (
            self._voting(draft.symbolizer, banks, draft.weights)
            for draft, *banks in zip(finalists, *by_actor, strict=True)
        )
        # Rare failures decide between finalists, so they play every validation seed and are
        # ranked by the low end of their intervals.
        policy = max(finals, key=lambda each: evaluate(task, each, seeds.VALIDATION).mean.low)
        fused, best, random = (
            evaluate(task, each) for each in (policy, self.best, random_policy(task.actions))
        )
        policy.composition = composition(fused, self.best.name, best, random)
        policy.evidence = trace.record
        return Fused(policy, trace, fused, best, random)

    def plain_tree(self) -> FusedPolicy:
        """A comparator: an axis-aligned tree of the same size, distilled from the best actor."""
        drafts = self._drafts([self.best], np.zeros(1), [], is_oblique=False)
        return max(drafts, key=lambda pair: pair[0])[1]

    def _drafts(
        self,
        actors: Sequence[Actor],
        standing: np.ndarray,
        studied: list[Episode],
        is_oblique: bool,
    ) -> Iterator[tuple[float, FusedPolicy]]:
        """DAgger: each round labels the states that the last round's policy reached.

        The episodes that it learns from are added to `studied`.
        """
        task = self.task

        def visit(policy: Any, block: int) -> np.ndarray:
            episodes = task.sample(policy, seeds.block(seeds.LEARNING, block), STEPS)
            studied.extend(episodes)
            return states_of(episodes)

        visited = [visit(actor, i) for i, actor in enumerate(actors)]
        directions = np.eye(task.width)
        if is_oblique and not task.is_discrete:
            directions = learning.logit_directions(actors, visited)
        weightings = [special.softmax(standing / t) for t in TEMPERATURES]
        states = visited[0][:0]
        labels: np.ndarray = np.zeros((len(actors), 0), int)
        for _ in progress(range(ROUNDS), "Learning the symbolizer"):
            known, states = len(states), np.concatenate(visited)
            labels = np.hstack([labels, [actor(states[known:]) for actor in actors]])
            symbolizer: Symbolizer = (
                learning.fit_lookup(task, actors, states, weightings[0], self.cells)
                if task.is_discrete
                else learning.fit_tree(states, labels, weightings[0], directions, self.cells)
            )
            cells, banks = symbolizer(states), []
            for actor, actions in zip(actors, labels, strict=True):
                rules = admit(actor.name, cells, actions, np.zeros(len(states)), self._least(actor))
                banks.append(Bank(actor.name, symbolizer.hash, "greedy", "", rules))
            drafts = [self._voting(symbolizer, banks, weights) for weights in weightings]
            distinct = {str(draft.decisions): draft for draft in reversed(drafts)}
            scored = [(self._validate(d).mean.value, d) for d in drafts if d in distinct.values()]
            yield from scored
            visited.append(visit(max(scored, key=lambda pair: pair[0])[1].act, len(visited)))

    def _voting(self, symbolizer: Symbolizer, banks: Sequence[Bank], weights: Any) -> FusedPolicy:
        return FusedPolicy(symbolizer, banks, self.task.names, "vote", weights)

    def _least(self, actor: Actor) -> float:
        """The best actor has a rule in every cell, so that the policy needs no one behind it."""
        return 0 if actor is self.best else MAJORITY

    def _validate(self, policy: Any) -> Returns:
        return evaluate(self.task, policy, seeds.VALIDATION[:FIRST_VALIDATION])


def _filling(
    symbolizers: Sequence[Symbolizer], played: Sequence[Episode], spare: Sequence[Episode]
) -> list[Episode]:
    """Those of `spare` that give evidence for the cells that `played` hardly reaches."""
    chosen, states = set(), states_of(spare)
    episode_of = np.repeat(np.arange(len(spare)), [len(episode.actions) for episode in spare])
    for symbolizer in symbolizers:
        visits = np.bincount(symbolizer(states_of(played)), minlength=symbolizer.cells)
        cells = symbolizer(states)
        for cell in np.flatnonzero(visits < LEAST_SUPPORT):
            chosen.update(episode_of[cells == cell][:LEAST_SUPPORT].tolist())
    return [spare[index] for index in sorted(chosen)]
