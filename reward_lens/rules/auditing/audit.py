"""Audit a fused policy: six verdicts, three mechanisms, and its return beside every comparator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from reward_lens.envs.binding import check_binding
from reward_lens.errors import InputError
from reward_lens.record import Record, RecordLike, open_record
from reward_lens.result import Result, arrow_table, sections, table
from reward_lens.rules.auditing import mechanisms, predicates
from reward_lens.rules.auditing.agreement import FreshStates, Opportunity, Pair, opportunity
from reward_lens.rules.auditing.coding import code_trace
from reward_lens.rules.auditing.critics import BACKUPS, RESERVOIR, CriticReport, Critics, pooled
from reward_lens.rules.auditing.lookahead import Lookahead, look_ahead
from reward_lens.rules.auditing.mechanisms import Mechanism
from reward_lens.rules.episodes import seeds
from reward_lens.rules.episodes.actors import Actor, as_actors, ensemble
from reward_lens.rules.episodes.evaluation import Returns, evaluate
from reward_lens.rules.episodes.task import Task, with_noise
from reward_lens.rules.episodes.traces import Trace, read_trace, record_episodes
from reward_lens.rules.fusion import protocol
from reward_lens.rules.fusion.search import CELLS, Fusion
from reward_lens.rules.policy.fused import FusedPolicy
from reward_lens.rules.policy.symbolizers import WIDEST_GRID
from reward_lens.rules.policy.verdict import Verdict

EXPLORATION_RATE = 0.4
FUSED = "fused rules"


@dataclass(frozen=True, repr=False)
class RuleAudit(Result):
    """`returns` holds the fused policy's, then each comparator's, and `actors` each actor's."""

    verdicts: Mapping[str, Verdict]
    mechanisms: Mapping[str, Mechanism]
    returns: Mapping[str, Returns]
    actors: Mapping[str, Returns]
    fidelity: Mapping[str, float]
    pairs: tuple[Pair, ...]
    opportunity: Opportunity
    critics: CriticReport
    lookahead: Lookahead
    _policy: FusedPolicy

    @property
    def policy(self) -> FusedPolicy:
        return self._policy

    @property
    def comparisons(self) -> list[tuple[str, Returns, Any]]:
        """Each policy, with the fused policy's paired lead over it."""
        fused = self.returns[FUSED]
        others = [*self.returns.items(), *self.actors.items()][1:]
        return [(FUSED, fused, ""), *((name, r, fused.minus(r)) for name, r in others)]

    def to_table(self) -> pa.Table:
        """Each policy's return."""
        return arrow_table(
            {"policy": name, "mean": r.mean, "median": r.median} for name, r, _ in self.comparisons
        )

    def __str__(self) -> str:
        rows = [(name, r.mean, f"{r.median:g}", lead) for name, r, lead in self.comparisons]
        return sections(
            "Predicates\n" + "\n".join(map(str, self.verdicts.values())),
            "Mechanisms\n" + "\n".join(map(str, self.mechanisms.values())),
            table(("policy", "mean return", "median", "fusion's lead"), rows),
        )


def audit(
    models: Any,
    env: Any = None,
    records: Sequence[RecordLike] = (),
    *,
    cells: int = CELLS,
    names: Sequence[str] | None = None,
    backups: int = BACKUPS,
) -> RuleAudit:
    """Fuse the models as `fuse` does, and audit the result.

    Args:
        env: By default the environment of the first record, if it is registered.
        records: One training record for each model, in the same order, or none.
        backups: Of fitted Q evaluation. Each carries the values one step further.
    """
    single = isinstance(records, str | Path | Record)
    opened = [open_record(record) for record in ([records] if single else records)]  # type: ignore[arg-type]
    task = Task(env, names, opened[0].config.get("env") if opened else None)
    actors = as_actors(models, task)
    if opened and len(opened) != len(actors):
        raise InputError(f"Got {len(opened)} records for {len(actors)} models. Give one for each.")
    if type(backups) is not int or backups < 1:
        raise InputError(f"backups is {backups!r}. Use a whole number such as {BACKUPS}.")
    trained = {actor.name: record for actor, record in zip(actors, opened, strict=False)}
    for actor, record in zip(actors, opened, strict=False):
        is_bare = hasattr(actor.model, "policy") and actor.normaliser is None
        if is_bare and record.config.get("normalised_observations"):
            raise InputError(f"The record of {actor.name} shows a VecNormalize. Pass that with it.")
    are_intact = all(record.verify().ok for record in opened)
    traces = [read_trace(record, task) for record in opened] if are_intact else []
    seeds.require_disjoint({"training": {seed for trace in traces for seed in trace.seeds}})

    fusion = Fusion(task, actors, cells)
    fused, fresh = fusion.run(), FreshStates(task, actors)
    policy, evidence = fused.policy, fused.evidence
    critics = Critics(task, actors, pooled(traces or _explore(task, actors)), backups).report(fresh)
    own = {a.name: fused.best if a is fusion.best else evaluate(task, a) for a in actors}
    best = max(own, key=lambda name: own[name].mean.value)
    returns = {
        FUSED: fused.returns,
        f"best on validation ({fusion.best.name})": fused.best,
        f"best in hindsight ({best})": own[best],
        "ensemble": evaluate(task, ensemble(actors)),
        "plain distilled tree": evaluate(task, fusion.plain_tree()),
        **_from_training(task, actors, traces, own),
        "FQE-GPI": critics.returns,
        "random actions": fused.random,
    }

    every = trained | {"the rules' evidence": policy.evidence}
    logs = [mechanisms.check_chains(every), mechanisms.check_replays(every, task.make)]
    checks = [*logs, mechanisms.check_provenance(policy, actors, [evidence])]
    unbound = [a.name for a, t in zip(actors, traces, strict=False) if not _is_bound(a, t.record)]
    fidelity = fresh.fidelity(policy.banks, policy.symbolizer)
    pairs = fresh.pairs(policy.banks, policy.symbolizer)
    admitted = opportunity(policy.banks, policy.symbolizer)
    found = [
        predicates.integrity(logs, unbound, len(opened)),
        predicates.lossless_coding(
            [code_trace(t, policy.symbolizer, 0) for t in traces or [evidence]]
        ),
        predicates.coverage(fidelity, fused.returns, admitted),
        predicates.agreement(pairs),
        policy.composition,
        predicates.value_model(critics, list(own.values()), fused.random),
    ]
    episodes = [episode for played in fresh.episodes for episode in played]
    return RuleAudit(
        {verdict.name: verdict for verdict in found},
        {check.name: check for check in checks},
        returns,
        own,
        fidelity,
        tuple(pairs),
        admitted,
        critics,
        look_ahead(task, policy, ensemble(actors), episodes),
        policy,
    )


def _from_training(
    task: Task, actors: Sequence[Actor], traces: Sequence[Trace], own: Mapping[str, Returns]
) -> dict[str, Returns]:
    """The comparators that need the training records."""
    if not traces:
        return {}
    best = max(zip(actors, traces, strict=True), key=lambda pair: protocol.training_return(pair[1]))
    returns = {f"best in training ({best[0].name})": own[best[0].name]}
    if not task.is_discrete and task.width <= WIDEST_GRID:
        grid = protocol.quartile_grid(
            task, [seeds.block(seeds.LEARNING, i) for i in range(len(actors))]
        )
        fused = protocol.confidence_fusion(task, grid, actors, traces)
        returns["quartile grid, backed by the ensemble"] = evaluate(task, fused)
    return returns


def _is_bound(actor: Actor, record: Record) -> bool:
    """A plain function has no weights to bind."""
    if record.config["host"] == "sb3":
        return not hasattr(actor.model, "policy") or check_binding(record, actor.model).ok
    return not hasattr(actor.model, "named_parameters") or check_binding(record, actor.model).ok


def _explore(task: Task, actors: Sequence[Actor]) -> list[Trace]:
    """The critics must also see what follows the actions that an actor would not take."""
    traces = []
    for i, actor in enumerate(actors):
        noisy = with_noise(actor, task.actions, EXPLORATION_RATE, i)
        episodes = task.sample(noisy, seeds.block(seeds.EXPLORATION, i), RESERVOIR)
        with TemporaryDirectory() as folder:
            traces.append(record_episodes(Path(folder), task, [episodes]))
    return traces
