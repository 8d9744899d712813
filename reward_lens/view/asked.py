"""What an address asks for."""

from concurrent.futures import BrokenExecutor
from typing import NamedTuple, Self

from werkzeug.datastructures import MultiDict

from reward_lens.browse.query import Condition
from reward_lens.browse.rollouts import numbered
from reward_lens.browse.search import Search
from reward_lens.errors import InputError
from reward_lens.measure import Finding
from reward_lens.view.source import Source
from reward_lens.view.worker import Findings

MOST_CONDITIONS = 20
Arguments = MultiDict[str, str]


class Asked(NamedTuple):
    """It `is_waiting` if it names a finding, and the findings are not ready."""

    search: Search
    conditions: list[Condition]
    sort: str
    page: int
    found: Findings | None
    finding: Finding | None
    is_waiting: bool

    @classmethod
    def of(cls, given: Arguments, source: Source) -> Self:
        if source.record.is_control:
            raise InputError("A control run has episodes, and no rollouts of text.")
        found, number = None, whole_number(given, "finding", 0)
        try:
            found, _ = source.findings()
        except InputError, BrokenExecutor:
            if number:  # a failed analysis stops no other browsing
                raise
        discovery = found and found.result.discovery
        finding = numbered(discovery, number) if number and discovery is not None else None
        texts = [text for text in given.getlist("where") if text.strip()]
        if len(texts) > MOST_CONDITIONS:
            raise InputError(f"Give at most {MOST_CONDITIONS} conditions.")
        behaviour = finding.feature if finding else None
        return cls(
            Search.of(given.get("text", ""), given.get("pattern", ""), behaviour),
            list(map(Condition.parsed, texts)),
            given.get("sort", ""),
            max(whole_number(given, "page", 1), 1),
            found,
            finding,
            is_waiting=bool(number) and not found,
        )


def whole_number(given: Arguments, name: str, default: int | None = None) -> int:
    text = given.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise InputError(f"{name} must be a whole number from 0.")
    return int(text)
