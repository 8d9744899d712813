"""The `traces.jsonl` of verifiers 0.5 and prime-rl: an episode, or one trace, on each line."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.importers import cells, chats
from reward_lens.importers.files import UnfinishedError
from reward_lens.importers.imported import Format, Imported
from reward_lens.importers.reshape import field
from reward_lens.importers.table import Row, Table
from reward_lens.wording.notes import coded

# These prefixes keep a task's own fields apart from the rest.
_SCORE, _WEIGHT, _METRIC = "(score) ", "(weight) ", "(metric) "
_GROUP, _KIND, _TOKENS, _TRUNCATED = "(group)", "(kind)", "(tokens)", "(truncated)"
_TRAINED = "trained on"


def _each_trace(row: Row) -> Iterator[Row]:
    episode = row.cells
    for trace in _objects(row, episode.get("traces", [episode]), "traces"):
        nodes = _objects(row, trace.get("nodes", []), "nodes")
        facts = _facts({"task": episode.get("task")} | episode | trace)
        try:
            scored = _scores(trace) | _of_nodes(nodes)
        except TypeError, ValueError, AttributeError, KeyError:
            raise InputError(
                f"{row.place}: a trace's rewards, metrics or nodes are not as verifiers writes "
                "them. Mend or delete that line."
            ) from None
        yield Row(row.place, facts | scored)


def _objects(row: Row, value: Any, name: str) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise InputError(f"{row.place}: {name!r} must be a list of objects.")
    return value


def _facts(trace: dict[str, Any]) -> dict[str, Any]:
    def first(*paths: str) -> Any:
        return next((found for path in paths if (found := field(trace, path)) is not None), None)

    task = first("task.data", "task")
    data = task if isinstance(task, dict) else {}
    source = {"env": first("env.name", "env.id", "info.env_name"), "agent": first("agent.name")}
    group = first("group.id", "group_id", "info.group_id", "task.key", "task.hash") or task
    if trace.get("dropped") is not None:
        kind = "marked as dropped"
    elif first("agent.trainable") is False:
        kind = "of an agent that is not trained"
    else:
        kind = "of an evaluation" if first("run.work.type", "run.type") == "eval" else _TRAINED
    return (
        {name: value for name, value in data.items() if name not in ("prompt", "system_prompt")}
        | source
        | {"stop_condition": trace.get("stop_condition")}
        | {"step": first("step", "run.work.step", "run.step"), _KIND: kind}
        | {_GROUP: None if group is None else [group, source], _TRUNCATED: first("is_truncated")}
    )


def _scores(trace: dict[str, Any]) -> dict[str, Any]:
    found = {_METRIC + name: value for name, value in (trace.get("metrics") or {}).items()}
    for name, reward in (trace.get("rewards") or {}).items():
        reward = reward if isinstance(reward, dict) else {"score": reward}
        found |= {_SCORE + name: reward.get("score"), _WEIGHT + name: reward.get("weight", 1.0)}
    return found


def _of_nodes(nodes: list[dict[str, Any]]) -> dict[str, Any]:
    """Only a sampled node is the model's. An example in the prompt has the role "assistant" too."""
    own = [node for node in nodes if node.get("sampled")]
    first = nodes.index(own[0]) if own else len(nodes)
    credit = [value for node in own for value in node.get("advantages") or ()]
    masks = [node["mask"] for node in own if node.get("mask")]
    return {
        "prompt": [node["message"] for node in nodes[:first]],
        "completion": [
            node["message"]
            if node.get("sampled") or node["message"].get("role") != chats.MODEL
            else node["message"] | {"role": "context"}
            for node in nodes[first:]
        ],
        "advantage": float(np.mean(np.array(credit, float))) if credit else None,
        _TOKENS: sum(map(sum, masks)) if masks or not own else None,
    }


def _understand(rows: Table, files: Sequence[Path]) -> Imported:
    kinds = np.array(rows.columns[_KIND])
    wanted = _TRAINED if _TRAINED in kinds else "of an evaluation"
    others, counts = np.unique(kinds[kinds != wanted], return_counts=True)
    rows = rows.take(kinds == wanted)
    names = [name.removeprefix(_SCORE) for name in rows.columns if name.startswith(_SCORE)]
    scores = {name: cells.numbers(rows, _SCORE + name) for name in names}
    scores = {name: values for name, values in scores.items() if not np.isnan(values).all()}
    if not scores:
        raise UnfinishedError("No trace of a trainable agent has a reward to analyse.")
    metrics = (name for name in rows.columns if name.startswith(_METRIC))
    source = Imported(
        rows=rows,
        text="completion",
        prompt="prompt",
        groups=cells.labels(rows, _GROUP),
        features={name.removeprefix(_METRIC): cells.numbers(rows, name) for name in metrics},
        used=[name for name in rows.columns if name.startswith("(")],
        inferred=[coded("grouped_as_traced")],
    )
    source.features = {n: v for n, v in source.features.items() if not np.isnan(v).all()}
    for kind, count in zip(others.tolist(), counts.tolist(), strict=True):
        source.inferred.append(coded("traces_left_out", count=count, which=kind))
    if files[0].parent.name == "effective":
        source.inferred.append(coded("effective_only"))
    for name, values in scores.items():
        _add_reward(source, name, values, cells.numbers(rows, _WEIGHT + name))
    if _is_filled(rows, "step", any):
        source.steps = cells.whole_numbers(rows, "step")
    if _is_filled(rows, "advantage", any):
        source.advantage, source.scaling = cells.numbers(rows, "advantage"), None
    if _is_filled(rows, _TOKENS, all):
        source.lengths["tokens"] = cells.whole_numbers(rows, _TOKENS)
    source.lengths["truncated"] = cells.numbers(rows, _TRUNCATED)
    return source


def _is_filled(rows: Table, name: str, quantifier: Any) -> bool:
    return quantifier(cell is not None for cell in rows.columns[name])


def _add_reward(source: Imported, name: str, scores: np.ndarray, weights: np.ndarray) -> None:
    """Environments may weight a reward differently, and a record has one weight for each."""
    weight, *others = np.unique(weights[~np.isnan(scores)]).tolist()
    if others:
        scores, weight = scores * weights, 1.0
        source.inferred.append(coded("weights_folded_in", reward=name))
    source.rewards[name], source.weights[name] = scores, weight


TRACES = Format("traces", ("traces|nodes", "task|rewards"), [_each_trace], _understand, True)
