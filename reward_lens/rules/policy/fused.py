"""Banks fused into one policy whose every decision can be traced. It needs NumPy alone."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.result import Result, bullets, require_choice, sections, table
from reward_lens.rules.policy.banks import Bank, Rule, require_one_symbolizer
from reward_lens.rules.policy.symbolizers import Lookup, Symbolizer, symbolizer_from
from reward_lens.rules.policy.verdict import Verdict
from reward_lens.wording.predicates import WITH_HELP

FORMAT, VERSION = "reward-lens-policy", 1
# Ties go to the earlier bank.
_RANKINGS: dict[str, Callable[[Rule], tuple[float, ...]]] = {
    "confidence": lambda rule: (rule.confidence, rule.support, rule.reward),
    "reward": lambda rule: (rule.reward, rule.confidence, rule.support),
    "support": lambda rule: (rule.support, rule.confidence, rule.reward),
}
ARBITERS = ("vote", *_RANKINGS, "random", "defer", "unanimous")
UNDECIDED = -1


class BlindSpotError(LookupError):
    """No rule decides an observation, and the policy has no fallback actor."""


@dataclass(frozen=True)
class Vote:
    rule: Rule
    weight: float


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """One decision. `action` is None if no rule decides it and there is no fallback."""

    action: int | None
    by_rules: bool
    cell: int
    condition: tuple[str, ...]
    observation: Mapping[str, float]
    votes: tuple[Vote, ...]
    conflict: bool
    blind: bool

    def __str__(self) -> str:
        how = "the rules" if self.by_rules else "the fallback actor"
        title = "No action: there is no fallback actor." if self.action is None else (
            f"Action {self.action}, chosen by {how}."
        )  # fmt: skip
        if self.blind:
            title += " This is a blind spot: no bank has a rule here."
        if self.conflict:
            title += " The banks conflict here."
        seen = ", ".join(f"{name} = {value:.4g}" for name, value in self.observation.items())
        header = ("source", "action", "weight", "confidence", "support", "ledger entries")
        rows = [
            (r.source, r.action, f"{weight:.3f}", f"{r.confidence:.2f}", r.support, _cited(r))
            for r, weight in ((vote.rule, vote.weight) for vote in self.votes)
        ]
        return sections(
            title,
            bullets([seen], "At ") + f"\nIn cell {self.cell}:\n" + bullets(self.condition),
            table(header, rows) if rows else "",
        )


def _cited(rule: Rule) -> str:
    first = rule.entries[0][:12] if rule.entries else "none"
    return f"{first} and {len(rule.entries) - 1} more" if rule.entries[1:] else first


class FusedPolicy:
    """Call it on an observation for an action.

    Args:
        names: Of the observation's numbers, with their units.
        arbiter: How a cell's rules decide. "vote" sums weight × confidence for each action.
            "confidence", "reward" and "support" take the best rule by that key. "random" draws a
            rule. "defer" leaves conflicts to the fallback, and "unanimous" also leaves it any cell
            that some bank has no rule for.
        weights: Each bank's weight in a vote.
        fallback: From observations of shape (n, width) to actions, where no rule decides.
    """

    composition: Any = None  # `fuse` sets its verdict
    _evidence: Any = None

    def __init__(
        self,
        symbolizer: Symbolizer,
        banks: Sequence[Bank],
        names: Sequence[str],
        arbiter: str = "vote",
        weights: Sequence[float] | None = None,
        fallback: Callable[[np.ndarray], np.ndarray] | None = None,
        seed: int = 0,
    ) -> None:
        require_choice("arbiter", arbiter, ARBITERS)
        require_one_symbolizer(banks, symbolizer.hash)
        self.symbolizer, self.banks, self.names = symbolizer, tuple(banks), tuple(names)
        self.arbiter, self.fallback = arbiter, fallback
        self.weights = tuple(map(float, [1] * len(banks) if weights is None else weights))
        self.rules = tuple(rule for bank in banks for rule in bank.rules)
        self.votes: dict[int, list[Vote]] = {}
        for bank, weight in zip(banks, self.weights, strict=True):
            for rule in bank.rules:
                self.votes.setdefault(rule.cell, []).append(Vote(rule, weight * rule.confidence))
        self.decisions = {cell: self._decide(votes) for cell, votes in self.votes.items()}
        self._rng = np.random.default_rng(seed)

    @property
    def evidence(self) -> Any:
        """The record that the rules cite, or None if it is not at hand."""
        if isinstance(self._evidence, Path):
            from reward_lens.record import Record

            self._evidence = Record(self._evidence)
        return self._evidence

    @evidence.setter
    def evidence(self, record: Any) -> None:
        self._evidence = record

    def __call__(self, observation: Any) -> int:
        return int(self.act(self._checked(observation))[0])

    def act(self, observations: np.ndarray) -> np.ndarray:
        """The actions for observations of shape (n, width)."""
        actions = self._by_rules(self.symbolizer(observations))
        if (undecided := actions == UNDECIDED).any():
            if self.fallback is None:
                raise BlindSpotError(
                    f"No rule decides {observations[undecided][0].tolist()}, and this policy has "
                    "no fallback actor. Load it with fallback=, a function of the observation."
                )
            actions[undecided] = self.fallback(observations[undecided])
        return actions

    def explain(self, observation: Any) -> Explanation:
        seen = self._checked(observation)
        cells = self.symbolizer(seen)
        cell, action = int(cells[0]), int(self._by_rules(cells)[0])
        by_rules, votes = action != UNDECIDED, self.votes.get(cell, [])
        return Explanation(
            action if by_rules else self.fallback and int(self.fallback(seen)[0]),  # type: ignore[arg-type]
            by_rules,
            cell,
            tuple(self.symbolizer.condition(cell, self.names)),
            dict(zip(self.names, seen[0].tolist(), strict=True)),
            tuple(votes),
            self.has_conflict(cell),
            not votes,
        )

    def has_conflict(self, cell: int) -> bool:
        return len({vote.rule.action for vote in self.votes.get(cell, ())}) > 1

    def __repr__(self) -> str:
        size = f"{len(self.rules):,} rules from {len(self.banks)} bank(s)"
        title = f"{size} in {len(self.votes):,} cells, with the arbiter {self.arbiter!r}."
        return sections(title, str(self.composition or ""))

    def to_dict(self) -> dict[str, Any]:
        hashes = sorted({entry for rule in self.rules for entry in rule.entries})
        place = {entry: i for i, entry in enumerate(hashes)}
        banks = [asdict(bank) for bank in self.banks]
        for rule in (rule for bank in banks for rule in bank["rules"]):
            rule["entries"] = [place[entry] for entry in rule["entries"]]
        stored = {
            "format": FORMAT,
            "version": VERSION,
            "names": self.names,
            "arbiter": self.arbiter,
            "weights": self.weights,
            "composition": self.composition and self.composition.to_dict(),
            "symbolizer": self.symbolizer.to_dict(),
            "ledger_entries": hashes,
            "banks": banks,
        }
        return stored | {"sha256": _checksum(stored)}

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as JSON. The record that its rules cite is copied to `<stem>.evidence`."""
        path = Path(path)
        require_unused(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(self.to_dict()), encoding="utf-8")
            if self.evidence:
                shutil.copytree(self.evidence.path, _beside(path))
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error}. Choose another place.") from None

    @classmethod
    def load(
        cls, path: str | PathLike[str], fallback: Callable[[Any], int] | None = None
    ) -> FusedPolicy:
        """`fallback` maps one observation, a flat array or a discrete state, to an action."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if (stored["format"], stored["version"]) != (FORMAT, VERSION):
                raise ValueError(f"its format is not {FORMAT} version {VERSION}")
            if stored.pop("sha256") != _checksum(stored):
                raise ValueError("it was edited or damaged after it was saved")
            banks = [_bank(bank, stored["ledger_entries"]) for bank in stored["banks"]]
            symbolizer = symbolizer_from(stored["symbolizer"])
            policy = cls(symbolizer, banks, stored["names"], stored["arbiter"], stored["weights"])
            policy.composition = stored["composition"] and Verdict(**stored["composition"])
            if policy.composition and len(policy.decisions) < symbolizer.cells:
                policy.composition = _with_help(policy.composition)
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not a saved policy: {error}") from None
        if _beside(Path(path)).is_dir():
            policy.evidence = _beside(Path(path).absolute())
        if fallback:
            one: Any = (lambda row: int(row[0])) if isinstance(symbolizer, Lookup) else np.asarray
            policy.fallback = lambda seen: np.array([fallback(one(row)) for row in seen])
        return policy

    def _decide(self, votes: list[Vote]) -> int:
        rules = [vote.rule for vote in votes]
        if self.arbiter in _RANKINGS:
            return max(rules, key=_RANKINGS[self.arbiter]).action
        totals: dict[int, float] = defaultdict(float)
        for vote in votes:
            totals[vote.rule.action] += vote.weight
        if self.arbiter == "defer" and len(totals) > 1:
            return UNDECIDED
        if self.arbiter == "unanimous" and (len(totals) > 1 or len(rules) < len(self.banks)):
            return UNDECIDED
        return max(totals, key=totals.__getitem__)

    def _by_rules(self, cells: np.ndarray) -> np.ndarray:
        if self.arbiter != "random":
            return np.array([self.decisions.get(cell, UNDECIDED) for cell in cells.tolist()])
        draws = zip(map(self.votes.get, cells.tolist()), self._rng.random(len(cells)), strict=True)
        return np.array([v[int(u * len(v))].rule.action if v else UNDECIDED for v, u in draws])

    def _checked(self, observation: Any) -> np.ndarray:
        try:
            seen = np.asarray(observation, np.float32).reshape(1, len(self.names))
            if np.isfinite(seen).all():
                return seen
        except ValueError, TypeError:
            pass
        raise InputError(f"Expected {len(self.names)} finite number(s), not {observation!r}.")


def _with_help(verdict: Verdict) -> Verdict:
    """A policy that was saved with blind spots was scored while an actor covered them."""
    evidence = verdict.evidence.removeprefix(f"{WITH_HELP} ")
    return replace(verdict, state="undetermined", evidence=f"{WITH_HELP} {evidence}")


def _checksum(stored: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def _beside(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(".json") + ".evidence")


def require_unused(path: Path) -> None:
    for place in (path, _beside(path)):
        if place.exists():
            raise InputError(f"{place} exists, and is not overwritten. Save under another name.")


def _bank(stored: dict[str, Any], hashes: list[str]) -> Bank:
    rules = (
        Rule(**rule | {"entries": tuple(hashes[i] for i in rule["entries"])})
        for rule in stored["rules"]
    )
    return Bank(
        stored["source"], stored["symbolizer"], stored["labels"], stored["head"], tuple(rules)
    )
