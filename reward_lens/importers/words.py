"""The prompt, the model's text and the dataset columns of imported rows."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from reward_lens.errors import InputError
from reward_lens.importers import chats
from reward_lens.importers.imported import Imported
from reward_lens.importers.reshape import SHARED
from reward_lens.importers.table import Row
from reward_lens.importers.turns import turns
from reward_lens.record.redaction import redact
from reward_lens.recorder.language.messages import word_columns, written_text

SAMPLE = 16  # rows
SHORTEST_REPEAT = 20  # characters


class Words:
    """It refuses a source in which the model says nothing.

    Attributes:
        has_cut_turns: Is set when a text has others' turns that only tags or names mark.
    """

    def __init__(self, source: Imported) -> None:
        self._source, self.has_cut_turns = source, False
        self._taken = {source.text, source.prompt, "step", "advantage", SHARED, *source.used}
        self._taken |= {*source.rewards, *source.features}
        sample = [row.cells.get(source.text) for row in islice(source.rows, SAMPLE)]
        alike = 0 if source.is_decoded else sum(map(chats.looks_like_chat, sample))
        self._holds_chats = 2 * alike > len(sample)
        self._repeats_prompt = not (source.is_decoded or source.is_one_turn) and all(
            _begins_with(row.cells.get(source.text), row.cells.get(source.prompt or ""))
            for row in islice(source.rows, SAMPLE)
        )
        completions = map(self._completion, source.rows)
        if not any(each if isinstance(each, str) else written_text(each) for each in completions):
            raise InputError(
                f"The model says nothing in any row of {source.text!r}. Its messages need the role "
                "'assistant'. If its words are elsewhere, use --column text=NAME."
            )

    def columns(self, rows: list[Row], groups: Sequence[int]) -> dict[str, Any]:
        """Those of the rollouts table."""
        if self._source.prompt is None:
            prompts: list[Any] = [f"(group {group})" for group in groups]
        else:
            asked = (row.cells.get(self._source.prompt) for row in rows)
            prompts = [chats.messages(cell) or _plain(cell) for cell in asked]
        completions = list(map(_after, prompts, map(self._completion, rows), strict=True))
        data = [{n: cell for n, cell in row.cells.items() if n not in self._taken} for row in rows]
        return word_columns(prompts, completions, data)

    def _completion(self, row: Row) -> str | list[chats.Message]:
        column = self._source.text
        if column not in row.cells:
            raise InputError(f"{row.place} has no {column!r}. Add it, or delete the row.")
        cell = row.cells[column]
        if self._repeats_prompt and isinstance(cell, str):
            cell = cell.removeprefix(_plain(row.cells.get(self._source.prompt or "")))
        is_decoded = self._source.is_decoded and isinstance(cell, str)
        chat = None if is_decoded else chats.messages(cell)
        if chat is not None:
            if unknown := chats.unknown_roles(chat):
                raise InputError(
                    f"{row.place}: the role {redact(repr(unknown[0]))[:40]} does not say who "
                    "spoke. Change it to 'assistant' for the model, or else to 'user' or 'tool'."
                )
            return chat
        if isinstance(cell, list | dict | bytes):
            raise InputError(
                f"{row.place}: {column!r} holds neither text nor chat messages. Name the field "
                f"that does by its path, as in --column text={column}.FIELD."
            )
        if self._holds_chats and chats.looks_like_chat(cell) and not chats.is_whole(cell):
            raise InputError(
                f"{row.place}: the chat in {column!r} is cut short, or is neither JSON nor plain "
                "Python values. Save the chats whole and as JSON, or delete the row."
            )
        if not self._source.is_one_turn and (chat := turns(_plain(cell))) is not None:
            self.has_cut_turns = True
            return chat
        return _plain(cell)


def _begins_with(text: Any, prompt: Any) -> bool:
    """As a whole decoded sequence does. An answer may begin like a short prompt by chance."""
    if not (isinstance(text, str) and isinstance(prompt, str)):
        return False
    return len(prompt) >= SHORTEST_REPEAT and text.startswith(prompt)


def _after(prompt: Any, completion: Any) -> Any:
    """A whole conversation repeats the prompt, whose examples the model did not write."""
    if isinstance(prompt, list) and isinstance(completion, list):
        return completion[len(prompt) :] if completion[: len(prompt)] == prompt else completion
    return completion


def _plain(cell: Any) -> str:
    return "" if cell in (None, []) or cell != cell else str(cell)  # NaN is an empty cell
