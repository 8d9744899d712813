"""Chat messages and dataset rows in the forms that the rollouts table stores."""

import json
from typing import Any


def as_json(value: Any) -> str | None:
    """None for plain text, and for nothing."""
    if not value or isinstance(value, str):
        return None
    # An image's repr holds its address, which would make equal runs differ.
    return json.dumps(value, default=lambda other: f"<{type(other).__name__}>")


def text_of(content: Any) -> str:
    """The text of a string, a chat or a message's list of parts."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if isinstance(content, dict):
        return text_of(content.get("content") or content.get("text"))
    return content if isinstance(content, str) else ""


def scalars(row: dict[str, Any], *without: str) -> dict[str, Any]:
    return {k: v for k, v in row.items() if k not in without and isinstance(v, str | int | float)}
