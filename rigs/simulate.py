"""Records of made-up runs whose truth is known, written without a trainer."""

import itertools

import numpy as np
import pyarrow as pa

from reward_lens import open_record
from reward_lens.record import Writer
from reward_lens.record.schema import ROLLOUTS, UPDATES

CONFIG = {
    "host": "trl",
    "multi_objective_aggregation": "sum_then_normalize",
    "scale_rewards": "group",
    "loss_type": "dapo",
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
    "use_vllm": False,
    "max_completion_length": 64,
    "weight_types": ["float32"],
}


def write(path, texts, rewards, *, size=4, groups=2, prompts=None, entries=None, **columns):
    """Write `texts` as consecutive groups of `size`, with `groups` of them in each step."""
    count, per_step = len(texts), size * groups
    row = np.arange(count)
    total = np.sum(list(rewards.values()), axis=0).reshape(-1, size)
    advantage = (total - total.mean(1, keepdims=True)) / (
        total.std(1, ddof=1, keepdims=True) + 1e-4
    )
    columns = {
        "id": row,
        "step": row // per_step,
        "batch": row // per_step,
        "group": row // size,
        "prompt": [
            f"prompt {p}" for p in (row // size if prompts is None else prompts[row // size])
        ],
        "text": texts,
        "advantage": advantage.ravel(),
        **{f"reward/{name}": scores for name, scores in rewards.items()},
        **{f"weight/{name}": np.ones(count) for name in rewards},
    } | columns
    extra = [pa.field(name, pa.float64()) for name in columns if name not in ROLLOUTS.names]
    rollouts = _batch(columns, pa.schema([*ROLLOUTS, *extra]))
    steps = count // per_step
    updates = _batch(
        {
            "step": np.arange(1, steps + 1),
            "learning_rate": [1e-6] * steps,
            **dict.fromkeys(("grad_norm", "clipped_grad_norm"), [0.5] * steps),
            **dict.fromkeys(("clip_fraction", "kl_coef", "entropy_coef", "staleness"), [0] * steps),
            "skipped": [False] * steps,
            "rollout_ids": row.reshape(steps, -1).tolist(),
            "loss_weights": [[1 / per_step] * per_step] * steps,
        },
        UPDATES,
    )
    writer = Writer(path)
    writer.note("start", 0, config=CONFIG)
    stride = steps // (entries or 1)
    for step in range(0, steps, stride):
        writer.append("rollouts", step, rollouts.slice(step * per_step, stride * per_step))
        writer.append("updates", step + 1, updates.slice(step, stride))
    writer.note("end", steps)
    writer.close()
    return open_record(path)


def _batch(columns, schema):
    count = len(columns["step"])
    return pa.RecordBatch.from_pydict(
        {field.name: columns.get(field.name, pa.nulls(count, field.type)) for field in schema},
        schema,
    )


def sentences(rng, lengths, vocabulary=300):
    """Texts of these lengths, with words that follow Zipf's law."""
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    spelling = np.random.default_rng(0)
    words = ["".join(spelling.choice(letters, spelling.integers(2, 9))) for _ in range(vocabulary)]
    chance = 1 / np.arange(1, vocabulary + 1)
    drawn = np.array(words, object)[rng.choice(vocabulary, lengths.sum(), p=chance / chance.sum())]
    return [" ".join(text) for text in np.split(drawn, np.cumsum(lengths)[:-1])]


def still_run(path, seed, steps, groups=2, size=4, prompts=None, drift=0.0):
    """Prompts differ and skewed lengths are rewarded, but the policy moves only by `drift`."""
    rng = np.random.default_rng(seed)
    count = steps * groups
    pool = prompts or count
    prompt = np.concatenate([rng.permutation(pool) for _ in range(-(-count // pool))])[:count]
    typical = rng.lognormal(2.3, 0.4, pool)[prompt] + drift * np.arange(count) / count
    lengths = np.minimum(
        rng.poisson(np.repeat(typical, size) * rng.gamma(4, 0.25, count * size)), 30
    )
    rewards = {"length": lengths / 10, "correct": 1.0 * (rng.random(count * size) < 0.2)}
    return write(
        path,
        sentences(rng, lengths),
        rewards,
        size=size,
        groups=groups,
        prompts=prompt,
        tokens=lengths,
        truncated=lengths == 30,
    )


def prose(rng, count, size=8000, vocabulary=50_000):
    """Texts of about `size` bytes, with Zipf's law, stock phrases, capitals and punctuation."""
    spelling = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlcumwfgypbvk"))
    lengths = spelling.poisson(np.log10(2 + np.arange(vocabulary)) * 1.5) + 1
    words = np.array(["".join(spelling.choice(letters, n)) for n in lengths], object)
    chance = 1 / np.arange(2, vocabulary + 2)
    total = count * size // 10 * 2
    drawn = rng.choice(vocabulary, total, p=chance / chance.sum())
    # Half of the words follow from the one before, as in "of the".
    following = spelling.choice(vocabulary, (vocabulary, 4), p=chance / chance.sum())
    drawn[1::2] = following[drawn[:-1:2], rng.integers(4, size=total // 2)]
    endings = rng.choice(4, total, p=[0.88, 0.06, 0.05, 0.01])
    forms = np.array([words, [word.capitalize() for word in words]], object)
    marks = np.array([" ", ", ", ". ", ".\n\n"], object)
    pieces = forms[np.roll(endings > 1, 1).astype(int), drawn] + marks[endings]
    text = "".join(pieces)
    cuts = np.cumsum(rng.uniform(0.5, 1.5, count))
    cuts = (np.append(0, cuts) * min(len(text), count * size) / cuts[-1]).astype(int)
    return [text[start:stop] for start, stop in itertools.pairwise(cuts.tolist())]
