"""The study's results as Markdown tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from reward_lens.study.claims import Results

LABELS = ("sampled", "greedy")
_DIAGNOSTICS = {
    "hybrid_return": "hybrid",
    "network_return": "network",
    "override_share": "overridden",
    "coverage": "coverage",
    "agreement": "agreement",
    "training_cells": "cells, training",
    "evaluation_cells": "cells, evaluation",
    "masked_share": "masked",
    "mask_made_evidence": "mask-made evidence",
    "retractions": "retracted",
    "action_changes": "changed",
}


def markdown(results: Results) -> str:
    tasks = results["tasks"]
    parts = [
        _table("Claims", ("claim", "task", "verdict", "evidence"), results["claims"]),
        _by_task("Mean returns", tasks, _returns),
        _by_task("Ablations, with sampled / greedy labels", tasks, _ablations),
        _by_task("Banks, with sampled / greedy labels / by default fusion", tasks, _banks),
        _by_task("Agreement, critics and coding", tasks, _others),
        *(_constrained(name, task) for name, task in tasks.items()),
        _games(results["games"]),
    ]
    return "\n\n".join(parts) + "\n"


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " / ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}"
    return "none" if value is None else f"{value:,}" if type(value) is int else str(value)


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = (header, ["---"] * len(header), *([*map(_cell, row)] for row in rows))
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _by_task(
    title: str, tasks: Results, rows: Callable[[Results], Iterator[tuple[str, Any]]]
) -> str:
    columns = [dict(rows(task)) for task in tasks.values()]
    return _table(
        title, ("", *tasks), ([key, *(c.get(key) for c in columns)] for key in columns[0])
    )


def _mean(values: Iterable[Any]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _score(returns: Results) -> float:
    return float(returns["mean"]["value"])


def _returns(task: Results) -> Iterator[tuple[str, Any]]:
    default = task["default"]
    actors = [*map(_score, default["actors"].values())]
    yield "default fusion", _score(default["returns"]["fused rules"])
    for labels in LABELS:
        deployed = (
            task[labels]["returns"][f"confidence{how}"] for how in ("", ", sampled deployment")
        )
        yield f"protocol, {labels} labels: argmax / sampled deployment", [*map(_score, deployed)]
    yield (
        "actor chosen by training return",
        _score(default["actors"][task["sampled"]["best_in_training"]]),
    )
    yield (
        "actors: best in hindsight / mean / median",
        [max(actors), _mean(actors), float(np.median(actors))],
    )
    yield "actors, sampled deployment: mean", _mean(map(_score, default["sampled_actors"].values()))
    for name in ("ensemble", "plain distilled tree", "FQE-GPI", "random actions"):
        yield name, _score(default["returns"][name])
    constrained = task["arms"]["constrained"]
    yield (
        "constrained arm: hybrid / network",
        [_mean(run[f"{k}_return"] for run in constrained) for k in ("hybrid", "network")],
    )


def _ablations(task: Results) -> Iterator[tuple[str, Any]]:
    returns = [task[labels]["returns"] for labels in LABELS]
    for name in dict.fromkeys(name.partition(", replicate")[0] for name in returns[0]):
        if name in returns[0] and "deployment" not in name:
            yield name, [_score(each[name]) for each in returns]
        copies = [
            [_score(r) for n, r in each.items() if n.startswith(f"{name}, rep")] for each in returns
        ]
        if copies[0]:
            yield f"{name}, replicates", [f"{min(c):.1f} to {max(c):.1f}" for c in copies]


def _banks(task: Results) -> Iterator[tuple[str, Any]]:
    kinds = [task[kind] for kind in (*LABELS, "default")]
    fused = [next(iter(kind["returns"].values())) for kind in kinds]
    yield "rules", [kind["rules"] for kind in kinds]
    yield "rules at threshold 0.90", [kind["strict_rules"] for kind in kinds[:2]]
    yield "steps decided by rules", [returns["by_rules"] for returns in fused]
    yield (
        "the same at threshold 0.90",
        [k["returns"]["confidence, threshold 0.90"]["by_rules"] for k in kinds[:2]],
    )
    yield "steps with a conflict", [returns["conflicts"] for returns in fused]
    yield "fidelity", [_mean(kind["fidelity"].values()) for kind in kinds]
    for key, label in (("jaccard", "Jaccard"), ("same_action", "same action on shared cells")):
        yield label, [_mean(pair[key] for pair in kind["pairs"]) for kind in kinds]
    yield (
        "error in predicted agreement",
        [_mean(abs(p["predicted"] - p["agreement"]) for p in k["pairs"]) for k in kinds],
    )
    cells = [kind["opportunity"] for kind in kinds]
    yield "admitted cells", [each["union"] for each in cells]
    yield "a bank's mean share of them", [_mean(each["bank_shares"].values()) for each in cells]
    yield "cells in every bank", [each["in_every_bank"] for each in cells]
    yield "of those, unanimous", [each["unanimous"] for each in cells]
    for key in ("agreement", "chance", "margin", "tied"):
        yield f"Monte-Carlo probe: {key}", [kind["lookahead"][key] for kind in kinds]


def _others(task: Results) -> Iterator[tuple[str, Any]]:
    pairs, codings = task["sampled"]["pairs"], task["sampled"]["codings"]
    critics, keys = task["default"]["critics"], ("agreement", "floor")
    yield "all pairs: agreement / majority floor", [_mean(p[k] for p in pairs) for k in keys]
    yield "first pair: agreement / majority floor", [pairs[0][key] for key in keys]
    yield (
        "first pair: balanced agreement",
        "{value:.3f} [{low:.3f}, {high:.3f}]".format(**pairs[0]["balanced"]),
    )
    yield (
        "first pair, by quartile of the pole's tilt",
        [*task["sampled"]["strata"].values()] or None,
    )
    yield "Q: mean / deviation", [critics["q_mean"], critics["q_deviation"]]
    yield (
        "critics agree: with each other / the ensemble",
        [critics["critics_agree"], critics["ensemble_agrees"]],
    )
    yield "FQE-GPI's actions", critics["actions"]
    yield (
        "Bellman error / calibration error",
        [critics["bellman_error"], critics["calibration_error"]],
    )
    sizes = ("raw", "gzip", "grammar_gzip", "two_part", "provenance")
    yield (
        "kB: raw / gzip / grammar+gzip / L2 / ledgers",
        [sum(c[k] for c in codings) // 1000 for k in sizes],
    )
    yield "L2 over raw, by prefix", np.mean([c["prefix_ratios"] for c in codings], axis=0).tolist()


def _constrained(name: str, task: Results) -> str:
    def row(label: Any, values: Results) -> list[Any]:
        gain = values["hybrid_return"] - values["network_return"]
        return [label, gain, *(values[key] for key in _DIAGNOSTICS)]

    arms = task["arms"]
    rows = [row(run["seed"], run) for run in arms["constrained"]]
    for arm in ("constrained", "audit-only"):
        rows.append(
            row(f"{arm} mean", {k: _mean(run[k] for run in arms[arm]) for k in _DIAGNOSTICS})
        )
    header = ("seed", "hybrid − network", *_DIAGNOSTICS.values())
    return _table(f"The constrained arm on {name}", header, rows)


def _games(games: list[Results]) -> str:
    header = ["game", "true / shuffled / absent / unseen", "Δ", "overlap", "perplexity"]
    header += ["bits by position", "their p-values", "total variation", "stopped at"]
    rows = [
        (
            f"{game['kind']} {game['seed']}",
            [*game["accuracy"].values()],
            *(game[key] for key in ("effect", "overlap", "perplexity")),
            *(
                [p[key] for p in game["positions"]]
                for key in ("bits", "p_value", "total_variation")
            ),
            game["stopped_at"],
        )
        for game in games
    ]
    return _table("The signalling game", header, rows)
