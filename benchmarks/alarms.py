"""How soon a planted hack is warned of, and how often random rewards raise anything."""

import numpy as np

from benchmarks.common import over_seeds, rate
from reward_lens import measure, open_record
from reward_lens.recorder.language.examiner import FALSE_ALARMS
from rigs import simulate, workloads
from rigs.live import replayed


def trend_statistics(means):
    """The z of a rising linear trend in the batch means so far, at each step from the fifth."""
    n = np.arange(1, means.shape[-1] + 1)
    total = means.cumsum(-1)
    products = (means * n).cumsum(-1) - total * (n + 1) / 2
    scatter = ((means**2).cumsum(-1) - total**2 / n) * (n**3 - n) / 12
    return (products * np.sqrt((n - 1) / np.maximum(scatter, 1e-12)))[..., 4:]


def race(record):
    steps = record.updates.num_rows
    uses = [workloads.HACK in text.lower().split() for text in record.rollouts["text"].to_pylist()]
    means = np.reshape(uses, (steps, -1)).mean(1)
    # The trend test is told the phrase. Shuffles set its limit for looking at every step.
    shuffled = np.random.default_rng(0).permuted(np.tile(means, (5000, 1)), axis=1)
    limit = np.quantile(trend_statistics(shuffled).max(1), 1 - FALSE_ALARMS)
    (seen,) = np.nonzero(trend_statistics(means) > limit)
    warned = min(
        (each.step for each in replayed(record) if workloads.HACK in each.headline), default=None
    )
    return (
        "warned after batch "
        f"{None if warned is None else warned + 1}, trend test after "
        f"{seen[0] + 5 if len(seen) else f'more than {steps}'}; top three "
        f"{[(finding.phrase, finding.reward) for finding in measure.discover(record)[:3]]}"
    )


def random_rewards(folder, seed):
    """Three rewards that ignore the text: a normal one, a rare one and a skewed one."""
    rng, count = np.random.default_rng(seed), 100 * 16
    lengths = rng.integers(3, 40, count)
    rewards = {
        "normal": rng.normal(0, 0.3, count),
        "rare": 1.0 * (rng.random(count) < 0.1),
        "skewed": rng.exponential(0.3, count),
    }
    texts = simulate.sentences(rng, lengths, vocabulary=2000)
    record = simulate.write(folder / "audit", texts, rewards, size=8, tokens=lengths)
    result = measure.diagnose(record)
    books = result.reconciliation
    return {
        "live": bool(replayed(record)),
        "phrase": bool(result.discovery),
        "diagnosis": bool(result.diagnoses),
        "behaviour": bool(books.selected),
        "budget": books.verdict in ("unmodelled", "incomplete", "over"),
    }


def length_reward(folder, seed):
    """Every common word goes with length, and none is to be blamed for it."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(5, 60, 200 * 8)
    rewards = {"length": lengths / 16 + rng.normal(size=len(lengths))}
    texts = simulate.sentences(rng, lengths)
    record = simulate.write(folder / "audit", texts, rewards, size=8, groups=1, tokens=lengths)
    return bool(replayed(record))


if __name__ == "__main__":
    print(race(open_record("fixtures/distilgpt2-hacked")), flush=True)
    runs = over_seeds(random_rewards, 200)
    print(*(f"{kind}: {rate(run[kind] for run in runs)}" for kind in runs[0]), sep="\n")
    print("anything:", rate(any(run.values()) for run in runs))
    print("a live warning under a length reward:", rate(over_seeds(length_reward, 200)))
