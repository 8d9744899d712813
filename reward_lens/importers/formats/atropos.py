"""Atropos's saved groups: a group on each line, with each rollout's whole conversation."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from reward_lens.errors import InputError
from reward_lens.importers import cells, chats
from reward_lens.importers.imported import Format, Imported
from reward_lens.importers.reshape import Each, drop_per_token, spread
from reward_lens.importers.table import Row, Table
from reward_lens.importers.turns import turns
from reward_lens.recorder.language.messages import text_of
from reward_lens.wording.notes import coded

_UNTRAINED = -100


def _part_chats(row: Row) -> Iterator[Row]:
    """The prompt is what the group's chats share, which may include turns of the model's."""
    held = row.cells.pop("messages", None)
    whole = [_chat(each) for each in held] if isinstance(held, list) else []
    if not (all(whole) and any(map(_last_turn, whole))):
        raise InputError(
            f"{row.place} has no 'messages' that show which words are the model's. Have the "
            "environment fill them in with roles, and save its groups again."
        )
    earlier = (chat[: (_last_turn(chat) or len(chat) + 1) - 1] for chat in whole)
    columns = zip(*(map(text_of, chat) for chat in earlier), strict=False)
    shared = len(list(takewhile(lambda same: same.count(same[0]) == len(same), columns)))
    while shared and whole[0][shared - 1]["role"] == chats.MODEL:
        shared -= 1
    row.cells["prompt"] = Each(chat[:shared] for chat in whole)
    row.cells["messages"] = Each(chat[shared:] for chat in whole)
    row.cells["group"] = row.place
    yield row


def _chat(held: Any) -> list[chats.Message]:
    """Where an environment gave no messages, Atropos puts the decoded tokens in one user turn."""
    chat = chats.messages(held) or []
    if len(chat) < 2 and not any(message["role"] == chats.MODEL for message in chat):
        return turns(text_of(held)) or []
    return chat


def _last_turn(chat: list[chats.Message]) -> int:
    """The model's, counted from 1. 0 if it has none."""
    own = (place for place, message in enumerate(chat, 1) if message["role"] == chats.MODEL)
    return max(own, default=0)


def _count_tokens(row: Row) -> Iterator[Row]:
    row.cells["trained"] = int((cells.listed_numbers(row, "masks") != _UNTRAINED).sum())
    yield row


def _understand(rows: Table, files: Sequence[Path]) -> Imported:
    return Imported(
        rows=rows,
        text="messages",
        prompt="prompt",
        groups=rows.columns["group"],
        steps=cells.whole_numbers(rows, "step") if "step" in rows.columns else None,
        lengths={"tokens": cells.whole_numbers(rows, "trained")},
        used=["group", "trained"],
        inferred=[coded("grouped_by_line")],
    ).with_total("scores", {})


ATROPOS = Format(
    "atropos",
    ("tokens", "masks", "scores"),
    [_part_chats, spread("messages", "scores", "masks"), _count_tokens, drop_per_token("tokens")],
    _understand,
)
