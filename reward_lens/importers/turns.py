"""Tell the model's turns from the others in a conversation that was decoded into one string."""

import re

from reward_lens.importers.chats import MODEL, Message

_HEADER = re.compile(
    r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*|<start_of_turn>(\w+)\n"
)
_CLOSER = re.compile(
    r"(?:(?:<\|(?:im_end|eot_id|eom_id|endoftext|end_of_text|begin_of_text)\|>|<end_of_turn>"
    r"|<bos>|<eos>)\s*)+"
)
_RESULT = "tool_response|tool_result|tool_output|function_results?"
# Where special tokens were skipped, a role's name is glued to the end of the turn before it.
_OTHERS_TURN = re.compile(
    rf"""
      (?:user|tool)\n+ (?P<tagged> <(?:{_RESULT})> .*? </(?:{_RESULT})> ) \s* (?:assistant\n+|\Z)
    | (?:user|tool)\n+ (?P<cut> <(?:{_RESULT})> (?:(?!</(?:{_RESULT})>).)* ) \Z
    | (?<![ ]) (?:user|tool|ipython|system)\n+ (?P<named> .*? ) (?<![ ]) assistant\n+
    | (?P<bare> <(?P<tag>{_RESULT})> (?:(?!<(?P=tag)>).)*? </(?P=tag)> )
    | (?P<deepseek> <\uff5ctool▁outputs?▁begin\uff5c> .*?
        (?:<\uff5ctool▁outputs?▁end\uff5c> (?!\s*<\uff5ctool▁output) | \Z) )
    | (?P<mistral> \[TOOL_RESULTS\] .*? (?:\[/TOOL_RESULTS\]|\Z) )
    | (?P<harmony> <\|start\|> (?!assistant) .*? (?:<\|end\|>|\Z) )
    | (?<=</search>) \s* (?P<found> <(?P<kind>information|result)> .*? (?:</(?P=kind)>|\Z) )
    | (?<=</code>) \s* (?P<run> <interpreter> .*? (?:</interpreter>|\Z) )
    | (?<=</action>) \s* (?P<seen> <observation> .*? (?:</observation>|\Z) )
    """,
    re.VERBOSE | re.DOTALL,
)
_SIGN = re.compile(
    rf"<(?:{_RESULT}|information|result|interpreter|observation)>"
    r"|<\uff5ctool▁output|\[TOOL_RESULTS\]|<\|start\|>"
)


def opens_anothers_turn(text: str) -> bool:
    header = _HEADER.match(_CLOSER.sub("", text[:200]))
    return header is not None and _role(header) != MODEL


def untemplated(text: str) -> str:
    """Without the tokens that a chat template begins and ends a turn with."""
    return _HEADER.sub("", _CLOSER.sub("", text)) if "<" in text else text


def _role(header: re.Match[str]) -> str:
    return header[header.lastindex or 0].replace("model", MODEL)


def turns(text: str) -> list[Message] | None:
    """None if all of it is one turn of the model's."""
    if "<" in text and _HEADER.search(text):
        return _by_headers(text)
    if "assistant\n" not in text and not _SIGN.search(text):
        return None
    chat, end = [], 0
    for match in _OTHERS_TURN.finditer(text):
        other = next(found for found in match.groups() if found is not None)
        chat += [_turn(MODEL, text[end : match.start()]), _turn("tool", other)]
        end = match.end()
    return _filled([*chat, _turn(MODEL, text[end:])]) if chat else None


def _by_headers(text: str) -> list[Message]:
    chat, role, end = [], MODEL, 0
    for header in _HEADER.finditer(text):
        chat.append(_turn(role, text[end : header.start()]))
        role, end = _role(header), header.end()
    return _filled([*chat, _turn(role, text[end:])])


def _turn(role: str, text: str) -> Message:
    return {"role": role, "content": untemplated(text).strip()}


def _filled(chat: list[Message]) -> list[Message]:
    return [message for message in chat if message["content"]]
