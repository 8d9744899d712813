"""Read chat messages however they were saved, so that the model's words alone are "assistant"."""

import ast
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from reward_lens.importers.files import mended
from reward_lens.recorder.language.messages import text_of

Message = dict[str, Any]

MODEL = "assistant"
_OF_THE_MODEL = {MODEL, "model", "ai", "agent", "gpt", "bot", "chatbot", "functioncall"}
_OF_OTHERS = {
    *("user", "human", "system", "developer", "context", "environment", "env", "observation"),
    *("tool", "function", "ipython", "toolresponse", "toolresult", "functionresponse"),
}
_SAID = ("content", "parts", "value", "tool_calls", "function_call")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_ITEM = re.compile(r"reasoning|\w+_call(_output)?|mcp_\w+")  # of the Responses API
_NAMES_A_FIELD = re.compile(r"""['"](role|from|choices|type)['"]\s*:""")
_OPENING = re.compile(r"""\s*\[\s*\{\s*['"‘’“”](role|content)['"‘’“”]\s*:""")


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_message, value))


def looks_like_chat(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_OPENING.match(cell))


def is_whole(text: str) -> bool:
    return parsed(text) is not None


def messages(cell: Any) -> list[Message] | None:
    """From messages or an API's response, held as such, as JSON or as a repr. None for the rest."""
    is_text = isinstance(cell, str)
    if is_text:
        if not (cell.lstrip()[:1] in ("[", "{") and _NAMES_A_FIELD.search(cell)):
            return None
        cell = parsed(cell)
    items = _unwrapped(cell)
    if not is_chat(items):
        return None
    # A model may be asked for JSON that happens to have a "role".
    if is_text and not all("role" not in item or item.keys() & _SAID for item in items):
        return None
    return [message for item in items for message in _standard(item)]


def unknown_roles(chat: list[Message]) -> list[Any]:
    roles = (message["role"] for message in chat)
    return [role for role in roles if role != MODEL and _folded(str(role)) not in _OF_OTHERS]


@lru_cache(256)
def _folded(role: str) -> str:
    return re.sub(r"[\W_]+", "", normalize("NFKC", role).casefold())


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if "role" in item or {"from", "value"} <= item.keys():
        return True
    if _is_of_langchain(item):
        return True
    return bool(_ITEM.fullmatch(str(item.get("type")))) and bool(
        item.keys() & {"id", "call_id", "summary"}
    )


def _is_of_langchain(item: Message) -> bool:
    return item.get("type") in ("human", "ai", "system", "tool") and "content" in item


def parsed(text: str) -> Any:
    """JSON, or what pandas writes of a list or a NumPy array. None if it is neither."""
    try:
        if re.match(r"[\s\[{]*\"", text):
            return mended(json.loads(text))
        # A repr escapes the line breaks in its strings, so a bare one parts an array's items.
        listed = re.sub(r"\}\r?\n\s*\{", "}, {", text.strip())
        return mended(ast.literal_eval(_Literals().visit(ast.parse(listed, mode="eval"))))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return None


class _Literals(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node


def _unwrapped(value: Any) -> Any:
    """The messages in a response of the Chat Completions or the Responses API."""
    match value:
        case {"choices": [choice]}:
            return _unwrapped(choice)
        case {"text": str(text), "finish_reason": _}:
            return [{"role": MODEL, "content": text}]
        case {"message": {"role": _} as message}:
            return [message]
        case {"output": [_, *_] as items} if not _is_message(value):
            return items
    return [value] if isinstance(value, dict) else value


def _standard(item: Message) -> Iterator[Message]:
    if "role" not in item and "from" in item:
        item = {"role": item["from"], "content": item.get("value")}
    if "role" not in item and _is_of_langchain(item):
        item = item | {"role": item["type"]}
    if "role" not in item:
        yield _of_response(item)
    elif _folded(str(item["role"])) in _OF_THE_MODEL:
        yield from _of_the_model(item)
    else:
        yield item | {"content": item["parts"]} if "parts" in item else item


def _of_response(item: Message) -> Message:
    if item["type"] == "reasoning":
        thought = text_of(item.get("content")) or text_of(item.get("summary"))
        return {"role": MODEL, "reasoning_content": thought}
    if item["type"] in ("function_call", "custom_tool_call", "mcp_call"):
        return {"role": MODEL, "tool_calls": [_call(item)]}
    return {"role": "tool", "content": item.get("output")}


def _of_the_model(item: Message) -> Iterator[Message]:
    """A server may put its tools' results among the parts of the model's own message."""
    content = item.get("content") or item.get("parts") or item.get("refusal") or item.get("content")
    thoughts = [text_of(next(filter(None, map(item.get, _THOUGHTS)), None))]
    held = item.get("tool_calls")
    held = parsed(held) if isinstance(held, str) else held
    calls = [*(held if isinstance(held, list) else [held]), item.get("function_call")]
    results = []
    if isinstance(content, list):
        parts, content = content, []
        for part in parts:
            match part:
                case {"type": "thinking" | "reasoning"} | {"thought": True}:
                    thoughts.append(text_of(part.get("thinking") or part))
                case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use"}:
                    calls.append(part)
                case {"functionCall": dict(call)} | {"function_call": dict(call)}:
                    calls.append(call)
                case {"type": str(kind)} if kind.endswith("_result"):
                    results.append({"role": "tool", "content": part.get("content")})
                case {"refusal": str(text)}:
                    content.append({"type": "text", "text": text})
                case _:
                    content.append(part)
    moved = (*_THOUGHTS, "parts", "refusal", "function_call", "tool_calls")
    found = {
        "reasoning_content": "\n".join(filter(None, thoughts)),
        "tool_calls": [_call(call) for call in calls if call],
    }
    yield (
        {name: value for name, value in item.items() if name not in moved}
        | {"role": MODEL, "content": content}
        | {name: value for name, value in found.items() if value}
    )
    yield from results


def _call(call: Any) -> Any:
    """In the Chat Completions API's form."""
    held = parsed(call) if isinstance(call, str) else call
    if not isinstance(held, dict):
        return call
    inner = held.get("function") or held.get("custom") or held
    if not isinstance(inner, dict):
        return held
    arguments = next((inner[key] for key in ("arguments", "input", "args") if key in inner), "")
    function = {"name": inner.get("name") or "", "arguments": arguments}
    return {key: held[key] for key in ("id", "type") if key in held} | {"function": function}
