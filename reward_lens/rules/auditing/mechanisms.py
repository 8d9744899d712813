"""The three mechanisms. They supply evidence, and a passing one is not a passing predicate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reward_lens.envs.replay import replay
from reward_lens.errors import InputError
from reward_lens.record import Record
from reward_lens.result import Result, bullets
from reward_lens.rules.episodes.actors import Actor
from reward_lens.rules.episodes.traces import Trace
from reward_lens.rules.policy.fused import FusedPolicy


@dataclass(frozen=True, repr=False)
class Mechanism(Result):
    name: str
    ok: bool
    evidence: str

    def __str__(self) -> str:
        return bullets([f"{self.name}: {'ok' if self.ok else 'FAILED'}. {self.evidence}"])


def check_chains(records: Mapping[str, Record]) -> Mechanism:
    problems = [f"{name}: {p}" for name, r in records.items() for p in r.verify().problems]
    evidence = " ".join(problems) or f"{len(records)} record(s) match their ledgers."
    return Mechanism("hash chain", not problems, evidence)


def check_replays(records: Mapping[str, Record], env: Any) -> Mechanism:
    problems, steps = [], 0
    for name, record in records.items():
        if not record.verify().ok:
            problems.append(f"{name} does not verify, so it was not replayed.")
            continue
        try:
            result = replay(record, env)
        except InputError as error:
            problems.append(f"{name}: {error}")
            continue
        problems += [f"{name}: {result.mismatch}"] if result.mismatch else []
        steps += result.transitions
    evidence = " ".join(problems) or f"{steps:,} transitions replay exactly."
    return Mechanism("environment replay", not problems, evidence)


def check_provenance(
    policy: FusedPolicy, actors: Sequence[Actor], traces: Sequence[Trace]
) -> Mechanism:
    """Count every rule again from its record, and compare its support and the entries it cites."""
    by_head, by_name = {t.record.head: t for t in traces}, {a.name: a for a in actors}
    unresolved = 0
    for bank in policy.banks:
        trace, actor = by_head.get(bank.head), by_name.get(bank.source)
        if trace is None or actor is None:
            unresolved += len(bank.rules)
            continue
        recounted = trace.bank(actor, policy.symbolizer, bank.labels, least_confidence=0)
        unresolved += len(set(bank.rules) - set(recounted.rules))
    count = len(policy.rules)
    evidence = f"{count - unresolved:,} of {count:,} rules resolve to the ledger entries they cite."
    return Mechanism("provenance", not unresolved, evidence)
