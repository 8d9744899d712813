"""The findings and diagnoses that a user has said are as they should be."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from reward_lens.errors import InputError

Marks = Iterable[str] | str | None


class Intended(NamedTuple):
    """Each mark is a diagnosis's kind, a reward's name, or words of a finding's phrase."""

    marks: tuple[str, ...] = ()

    @classmethod
    def of(cls, marks: Marks) -> Self:
        listed = (
            tuple(marks) if isinstance(marks, list | tuple | set) else (marks,) if marks else ()
        )
        texts = tuple(mark for mark in listed if isinstance(mark, str) and mark.strip())
        if texts != listed:
            raise InputError(
                'intended takes phrases, rewards and kinds, as in ["<think>", "truncation"].'
            )
        return cls(texts)

    def covers(self, lead: Any) -> bool:
        """A reward's name covers what it pays for, and never a diagnosis that it is broken."""
        if lead.kind != "finding":
            return lead.kind in self.marks
        return any(mark == lead.reward or _has(lead.phrase, mark) for mark in self.marks)


def _has(phrase: str, words: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", phrase, re.IGNORECASE))
