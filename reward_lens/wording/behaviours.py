"""A behaviour in words that can follow "answers that". Each function takes the behaviour."""

from collections.abc import Sequence
from typing import Any

NAMED = 4


def any_of(behaviour: Any) -> str:
    unquoted = [cue for cue in behaviour.cues if not (cue.is_quotable and behaviour.like)]
    by_verb: dict[str, list[str]] = {}
    for verb, thing in map(_cue, unquoted[:NAMED]):
        by_verb.setdefault(verb, []).append(thing)
    ways = [f"{verb} {either(things)}" for verb, things in by_verb.items()]
    if behaviour.like:
        ways.insert(0 if behaviour.cues[0].is_quotable else len(ways), alike(behaviour.like))
    ways += ["the like"] if unquoted[NAMED:] else []
    return ("do not " if behaviour.absent else "") + ", or ".join(ways)


def alike(sentences: Sequence[str]) -> str:
    return "say things like " + either([quoted(sentence) for sentence in sentences])


def worded(words: Sequence[str]) -> str:
    return "use words like " + either([quoted(word) for word in words])


def label(behaviour: Any) -> str:
    if not hasattr(behaviour, "cues"):
        return behaviour.like[0] if behaviour.like else ", ".join(behaviour.words)
    cue = behaviour.cues[0]
    name = _shape(cue) if cue.family == "shapes" else cue.shown
    return f"no {name}" if behaviour.absent else name


def quoted(text: str) -> str:
    return '"' + text.replace("\n", "\\n") + '"'


def either(items: Sequence[str], word: str = "or") -> str:
    return f" {word} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _cue(cue: Any) -> tuple[str, str]:
    if cue.family == "shapes":
        return "have", _shape(cue)
    thing = quoted(cue.shown) + (f" at least {cue.at_least} times" if cue.at_least > 1 else "")
    if cue.family == "forms":
        thing = f"text shaped like {thing}"
    verb = {"start": "begin with", "end": "end with"}.get(cue.place)
    return verb or ("say" if cue.family == "words" else "have"), thing


def _shape(cue: Any) -> str:
    if cue.name.startswith("%"):
        return f"at least {cue.at_least}{cue.name}"
    return cue.name if cue.at_least == 1 else f"{cue.name} ({cue.at_least} or more)"
