"""Decide which column of a table plays which role."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from reward_lens.errors import InputError

ColumnMap = Mapping[str, str | Sequence[str]]
Roles = dict[str, list[str]]

_USUAL_NAMES = {
    "text": ("text", "completion", "response", "output", "generation"),
    "prompt": ("prompt", "input", "question", "query"),
    "group": ("group", "groupid", "promptid", "exampleid", "questionid"),
    "step": (),
    "advantage": ("advantage",),
    "total": ("reward", "score", "totalreward"),
    "reward": (),
    "tokens": ("tokens", "completiontokens"),
    "truncated": ("truncated", "istruncated"),
}
_RARER_NAMES = {  # which count only where no column has a usual one
    "text": ("completions", "responses", "outputs", "messages", "conversation", "conversations"),
    "prompt": ("prompts",),
    "advantage": ("advantages",),
    "total": (
        *("rewards", "scores", "rewardtotal", "rewardstotal", "rewardsum", "finalreward"),
        *("rewardfinal", "rewardsfinal", "overallreward", "rewardoverall", "combinedreward"),
    ),
}
_REWARD = re.compile(r"rewards?[\W_].+|.+[\W_]reward([\W_]func)?", re.IGNORECASE)
_ABOUT_A_REWARD = {
    *("reward", "rewards", "mean", "avg", "average", "std", "var", "min", "max", "group", "batch"),
    *("rank", "baseline", "time", "ms", "seconds", "latency", "weight", "id", "version", "model"),
}
_OF_A_WHOLE_REWARD = {
    *("reward", "rewards", "raw", "norm", "normalized", "normalised", "scaled", "clipped"),
    *("shaped", "weighted", "centered", "centred"),
}
_STEP = {"step", "iteration", "iter"}
_TIME = {*_STEP, "epoch", "round", "batch", "update", "checkpoint", "ckpt", "version"}
_NUMBERING = {"id", "idx", "index", "num", "number", "no"}
_OF_TRAINING = {
    *("train", "training", "trainer", "global", "gen", "generation", "optimizer", "opt", "rl"),
    *("policy", "meta", "metadata", "eval"),
}


def _folded(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def names_the_step(name: str) -> bool:
    """As "train/global_step" does, and "env_step" or "step_id", which may count turns, does not."""
    if _folded(name) in ("globalstep", "globalsteps", "trainstep"):
        return True
    rest = set(_words(name)) - _OF_TRAINING
    return len(rest) == 1 and rest <= _STEP


def may_name_the_step(name: str) -> bool:
    words = [word for word in _words(name) if word not in _NUMBERING]
    return names_the_step(name) or words == ["steps"] or bool(set(words[-1:]) & _TIME)


def names_a_reward(name: str) -> bool:
    return bool(_REWARD.fullmatch(name)) and not set(_words(name)) <= _ABOUT_A_REWARD


def checked(given: ColumnMap) -> Roles:
    """A role that is given no column is known to have none."""
    roles = {}
    for role, names in given.items():
        if role not in _USUAL_NAMES:
            raise InputError(f"{role!r} is not a role. Use one of: {', '.join(_USUAL_NAMES)}.")
        listed = list(names) if isinstance(names, list | tuple) else [names]
        if not all(isinstance(name, str) for name in listed):
            raise InputError(f"A column is given by its name, not as {names!r}.")
        roles[role] = [str(name) for name in listed if name]
    return roles


def is_header(cells: list[str], given: Roles) -> bool:
    names = given.get("text") or (*_USUAL_NAMES["text"], *_RARER_NAMES["text"])
    return bool({*map(_folded, cells)} & {*map(_folded, names)})


def candidates(
    columns: Sequence[str], given: Roles, is_numeric: Callable[[str], bool] = lambda _: True
) -> Roles:
    """Each role's columns: those given, or else those with a usual name in any letter case."""
    roles = {
        role: [column for name in names for column in _called(name, columns)]
        for role, names in given.items()
    }
    for role, usual in _USUAL_NAMES.items():
        if role in roles:
            continue
        free = [c for c in columns if not any(c in taken for taken in roles.values())]
        if role == "step":
            roles[role] = list(filter(names_the_step, free))
        elif role == "reward":
            roles[role] = [c for c in free if names_a_reward(c) and is_numeric(c)]
        else:
            rarer = (c for c in free if _folded(c) in _RARER_NAMES.get(role, ()))
            is_words = role in ("text", "prompt")
            roles[role] = [
                c for c in free if _folded(c) in usual and (role != "tokens" or is_numeric(c))
            ] or [c for c in rarer if is_words or is_numeric(c)]
    return roles


def _called(name: str, columns: Sequence[str]) -> list[str]:
    return [name] if name in columns else [c for c in columns if _folded(c) == _folded(name)]


def require_settled(
    roles: Roles, columns: Sequence[str], given: Roles, fields: Iterable[str]
) -> None:
    """Ask where a role has no column or several. `fields` are the names that a user can give."""
    listing = f"The columns are: {', '.join(name[:60] for name in list(fields)[:40])}."
    for name in (name for names in given.values() for name in names):
        if len(_called(name, columns)) != 1:
            raise InputError(f"There is no single column {name!r}. {listing}")
    for role, found in roles.items():
        if len(found) > 1 and role != "reward":
            raise InputError(
                f"Either of {' and '.join(map(repr, found))} could be the {role}. "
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
    wholes = [name for name in roles["reward"] if set(_words(name)) <= _OF_A_WHOLE_REWARD]
    if wholes and len(roles["reward"]) > 1 and not roles["total"] and "reward" not in given:
        raise InputError(
            f"{wholes[0]!r} may be a form of the whole reward, and not a part to add to the "
            "others. Name the one that was trained on with --column total=NAME, or each part "
            "with --column reward=NAME."
        )
