"""GRPO on a softmax that is linear in fixed features, in numpy: a probed run in half a second.

Its completions are the oracle's, and are enumerated, so that each force's part in the movement is
known exactly. It makes a `Run` in memory, and shares no code with the recorder.
"""

import itertools
from collections import defaultdict

import numpy as np
import pyarrow as pa
from scipy import special

from reward_lens.measure.frame.run import Frame, Run
from reward_lens.record.schema import PROBES, UPDATES
from reward_lens.record.settings import Optimizer, Settings

LENGTH, WORDS, PROMPTS, GROUP, WIDTH = 4, 5, 3, 8, 32
_BODIES = [b for n in range(LENGTH + 1) for b in itertools.product(range(1, WORDS), repeat=n)]
TOKENS = np.array([(*body, *[0] * LENGTH)[:LENGTH] for body in _BODIES])
MASK = np.array([np.arange(LENGTH) <= len(body) for body in _BODIES])
_PREVIOUS = np.column_stack([np.zeros(len(TOKENS), int), TOKENS[:, :-1]])
_CONTEXTS = (
    np.arange(PROMPTS)[:, None, None] * LENGTH * WORDS + np.arange(LENGTH) * WORDS + _PREVIOUS
)
FEATURES = {
    "a": (TOKENS == 1).sum(1),
    "bb": (TOKENS == 2).sum(1),
    "starts_ccc": TOKENS[:, 0] == 3,
    "chars": TOKENS.sum(1),
    "response_tokens": MASK.sum(1),
}
GRADED = {"likes_a": 1.0 * FEATURES["a"], "dislikes_bb": -0.5 * FEATURES["bb"]}
BINARY = {"right": 1.0 * np.isin(TOKENS[:, :2] @ (10, 1), (12, 33))}  # ties half of the groups


def train(
    seed,
    steps=400,
    groups=4,
    rewards=GRADED,
    lr=1e-6,
    beta=0.0,
    entropy_coef=0.0,
    offset=0.0,
    budget_every=8,
    chance=1.0,
):
    """The run, and each force's exact part in each feature's movement.

    `offset` is added to the logit of "a" in the reference policy. `chance` is that of scoring a
    rollout with no advantage.
    """
    rng = np.random.default_rng(seed)
    parts = [rng.normal(size=(n, WIDTH)) for n in (PROMPTS, LENGTH, WORDS)]
    inputs = np.tanh([sum(each) / 2 for each in itertools.product(*parts)])
    weights = rng.normal(size=(WIDTH, WORDS)) * 0.1
    reference = special.log_softmax(inputs @ weights + offset * np.eye(WORDS)[1], 1)
    features = FEATURES | {f"reward/{name}": score for name, score in rewards.items()}
    values = np.column_stack(list(features.values()))
    rows, updates, probes = defaultdict(list), [], []
    moments, second, credit, last = defaultdict(float), 0.0, defaultdict(float), None
    size = groups * GROUP

    for step in range(steps):
        logp = special.log_softmax(inputs @ weights, 1)
        chances = np.exp((logp[_CONTEXTS, TOKENS] * MASK).sum(2))
        prompts = rng.integers(PROMPTS, size=groups).repeat(GROUP)
        drawn = (chances.cumsum(1)[prompts, :-1] < rng.random((size, 1))).sum(1)
        context, tokens, mask = _CONTEXTS[prompts, drawn], TOKENS[drawn], MASK[drawn]
        slopes = (np.eye(WORDS)[tokens] - np.exp(logp[context])) * mask[..., None]
        scores = (inputs[context].mT @ slopes).reshape(size, -1)

        paid = np.array([score[drawn] for score in rewards.values()]).reshape(-1, groups, GROUP)
        spread = paid.sum(0).std(1, ddof=1, keepdims=True) + 1e-4
        shares = (paid - paid.mean(2, keepdims=True)) / spread * (spread > 2e-4)
        shares = shares.reshape(-1, size)
        advantage, ids = shares.sum(0), step * size + np.arange(size)
        odds = np.where(advantage != 0, 1, chance)
        is_scored = rng.random(size) < odds
        if last:
            directions, columns, rate = last
            stored = {"delta": directions["update"], "kernel": columns.T}
            if step % budget_every == 0:
                stored |= {f"along_{n}": d for n, d in directions.items() if "/" not in n}
            seen = scores * is_scored[:, None]
            probes.append(
                {name: (seen @ direction).ravel() for name, direction in stored.items()}
                | {"start": step - 1, "step": step, "distance": rate, "uncovered_share": 0.0}
                | {"first_row": ids[0], "first_column": ids[0] - size, "columns": size}
                | {"chance": odds, "is_scored": is_scored}
            )

        ascents = {f"reward/{name}": a @ scores for name, a in zip(rewards, shares, strict=True)}
        if beta:
            gaps = (reference - logp)[context, tokens, None]
            ascents["kl"] = beta * (inputs[context].mT @ (gaps * slopes)).sum(0).ravel()
        if entropy_coef:
            entropy = -np.sum(np.exp(logp) * logp, 1, keepdims=True)
            rises = (-np.exp(logp) * (logp + entropy))[context] * mask[..., None]
            ascents["entropy"] = entropy_coef * (inputs[context].mT @ rises).sum(0).ravel()
        ascents = {name: ascent / mask.sum() for name, ascent in ascents.items()}
        gradient = sum(ascents.values())
        second = 0.999 * second + 0.001 * gradient**2
        scale = 1 / (np.sqrt(second / (1 - 0.999 ** (step + 1))) + 1e-8)
        changes = {}
        for name, ascent in ascents.items():
            moments[name] = 0.9 * moments[name] + 0.1 * ascent
            changes[name] = lr * scale * moments[name] / (1 - 0.9 ** (step + 1))
            moved = inputs @ changes[name].reshape(weights.shape)
            moved -= np.sum(np.exp(logp) * moved, 1, keepdims=True)
            gains = chances * (moved[_CONTEXTS, TOKENS] * MASK).sum(2)
            credit[name] += gains.mean(0) @ values * (step < steps - 1)
        change = sum(changes.values())
        weights = weights + change.reshape(weights.shape)
        directions = {name: lr * scale * ascent for name, ascent in ascents.items()}
        directions |= {"update": change, "momentum": change - lr * scale * gradient}
        last = directions, scores * scale * (is_scored / odds)[:, None], np.linalg.norm(change)

        norm = np.linalg.norm(gradient)
        updates.append(
            {"step": step + 1, "learning_rate": lr, "grad_norm": norm, "clipped_grad_norm": norm}
            | {"kl_coef": beta, "entropy_coef": entropy_coef, "staleness": 0, "skipped": False}
            | {"rollout_ids": ids, "loss_weights": np.full(size, 1 / mask.sum())}
        )
        columns = {"id": ids, "step": ids // size, "batch": ids // size, "group": ids // GROUP}
        columns |= {"advantage": advantage, "prompt_digest": prompts, "fingerprint": drawn}
        columns |= {"tokens": mask.sum(1), "truncated": TOKENS[drawn].all(1)}
        columns |= {f"feature/{name}": 1.0 * each[drawn] for name, each in FEATURES.items()}
        for name, score in rewards.items():
            columns |= {f"reward/{name}": score[drawn], f"weight/{name}": np.ones(size)}
        for name, column in columns.items():
            rows[name].append(column)

    frame = Frame(
        pa.table({name: np.concatenate(column) for name, column in rows.items()}),
        {0: Settings(trainer="trl", optimizer=Optimizer("AdamW", 0.9))},
        pa.Table.from_pylist(updates, UPDATES),
        pa.Table.from_pylist(probes, PROBES),
    )
    exact = {force: dict(zip(features, each, strict=True)) for force, each in credit.items()}
    return Run(frame), exact
