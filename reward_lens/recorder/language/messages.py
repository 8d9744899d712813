"""Prompts, completions and dataset rows in the forms that the rollouts table stores."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

LARGEST_DATUM = 2**16  # bytes of JSON, for a list, a dict or an array


def word_columns(
    prompts: Sequence[Any], completions: Sequence[Any], data: Sequence[Mapping[str, Any]]
) -> dict[str, list[Any]]:
    """Each is text or a chat. `dropped` names the dataset columns that could not be kept."""
    dropped: dict[str, None] = {}
    return {
        "prompt": list(map(text_of, prompts)),
        "prompt_messages": list(map(_as_json, prompts)),
        "text": [each if isinstance(each, str) else written_text(each) for each in completions],
        "messages": list(map(_as_json, completions)),
        "data": [_data_json(row, dropped) for row in data],
        "dropped": list(dropped),
    }


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def text_of(content: Any) -> str:
    """The text of a string, a chat or a message's list of parts."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if isinstance(content, dict):
        return text_of(content.get("content") or content.get("text"))
    return content if isinstance(content, str) else ""


def written_text(chat: list[dict[str, Any]]) -> str:
    """What the model wrote: the assistant's reasoning, content and tool calls."""
    return "\n".join(text for _, text, is_own in turns(chat) if is_own)


def turns(chat: list[dict[str, Any]]) -> Iterator[tuple[str, str, bool]]:
    """Each piece of a chat that has text: a label, the text, and whether the model wrote it."""
    for message in chat:
        role, calls = message["role"], message.get("tool_calls")
        pieces = [("reasoning", text_of(message.get("reasoning_content")))]
        pieces += [(f"{role} {message.get('name') or ''}", text_of(message.get("content")))]
        pieces += (("tool call", _call_text(c)) for c in (calls if isinstance(calls, list) else ()))
        yield from ((label, text, role == "assistant") for label, text in pieces if text)


def _call_text(call: Any) -> str:
    # A call's id and type come from the server, not the model.
    call = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(call, dict):
        return str(call)
    arguments = call.get("arguments") or ""
    shown = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
    return f"{call.get('name', '')} {shown}"


def _as_json(value: Any) -> str | None:
    """None for plain text, and for nothing."""
    if not value or isinstance(value, str):
        return None
    # An image's repr holds its address, which would make equal runs differ.
    return json.dumps(value, default=lambda other: f"<{type(other).__name__}>")


def _data_json(row: Mapping[str, Any], dropped: dict[str, None]) -> str | None:
    kept = {}
    for name, value in row.items():
        if isinstance(value, str | int | float) or (value is not None and _fits(value)):
            kept[str(name)] = value
        elif value is not None:
            dropped[str(name)] = None
    return json.dumps(kept, default=_listed) if kept else None


def _fits(value: Any) -> bool:
    try:
        return len(json.dumps(value, default=_listed)) <= LARGEST_DATUM
    except TypeError, ValueError, RecursionError:
        return False


def _listed(array: Any) -> Any:
    """An array or a tensor. One that is plainly too large is not converted."""
    if not hasattr(array, "tolist") or getattr(array, "nbytes", 0) > 8 * LARGEST_DATUM:
        raise TypeError("not plain data")
    return array.tolist()
