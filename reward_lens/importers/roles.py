"""Decide which column of a table plays which role."""

import re
from collections.abc import Mapping, Sequence

from reward_lens.errors import InputError

ColumnMap = Mapping[str, str | Sequence[str]]

_USUAL_NAMES = {
    "text": ("text", "completion", "response", "output", "generation"),
    "prompt": ("prompt", "input", "question", "query"),
    "group": ("group", "groupid", "promptid", "exampleid", "questionid"),
    "step": ("step", "globalstep", "iteration"),
    "advantage": ("advantage",),
    "total": ("reward", "score", "totalreward"),
    "reward": (),
    "tokens": ("tokens", "completiontokens"),
    "truncated": ("truncated", "istruncated"),
}
_REWARD = re.compile(r"rewards?[\W_].+|.+[\W_]reward([\W_]func)?", re.IGNORECASE)


def _folded(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _listed(names: str | Sequence[str]) -> list[str]:
    listed = list(names) if isinstance(names, list | tuple) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"A column is given by its name, not as {names!r}.")
    return list(map(str, listed))


def is_header(cells: list[str], given: ColumnMap) -> bool:
    names = _listed(given.get("text", _USUAL_NAMES["text"]))
    return bool({*map(_folded, cells)} & {*map(_folded, names)})


def assign(columns: Sequence[str], given: ColumnMap) -> dict[str, list[str]]:
    """Each role's columns: those given, or else those with a usual name in any letter case."""
    listing = f"The columns are: {', '.join(name[:40] for name in columns[:30])}."
    roles: dict[str, list[str]] = {}
    for role, names in given.items():
        if role not in _USUAL_NAMES:
            raise InputError(f"{role!r} is not a role. Use one of: {', '.join(_USUAL_NAMES)}.")
        roles[role] = []
        for name in _listed(names):
            found = (
                [name] if name in columns else [c for c in columns if _folded(c) == _folded(name)]
            )
            if len(found) != 1:
                raise InputError(f"There is no single column {name!r}. {listing}")
            roles[role] += found
    for role, usual in _USUAL_NAMES.items():
        free = [c for c in columns if not any(c in taken for taken in roles.values())]
        if role == "reward":
            roles.setdefault(role, [c for c in free if _REWARD.fullmatch(c)])
            continue
        roles.setdefault(role, [c for c in free if _folded(c) in usual])
        if len(roles[role]) > 1:
            raise InputError(
                f"Either of {' and '.join(map(repr, roles[role]))} could be the {role}. "
                f"Choose with --column {role}=NAME."
            )
    if not roles["text"]:
        raise InputError(f"No column holds the completions. Use --column text=NAME. {listing}")
    if not roles["group"] and not roles["prompt"]:
        raise InputError(
            "The file has no groups: no column says which completions share a prompt. "
            f"Use --column group=NAME or --column prompt=NAME. {listing}"
        )
    if not (roles["total"] or roles["reward"] or roles["advantage"]):
        raise InputError(f"No column holds a reward. Use --column reward=NAME. {listing}")
    return roles
