"""Made-up runs that learn a task, healthy or with one planted fault."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy import special

from reward_lens import open_record
from reward_lens.record import Writer
from reward_lens.record.schema import METRICS
from reward_lens.recorder.language.metrics import given_rows
from reward_lens.stats.advantage import GRPO, advantage_parts
from reward_lens.stats.groups import Groups
from rigs import simulate

SOURCES = ("maths", "code", "trivia")
FAULTY = "code"


@dataclass(frozen=True)
class Plan:
    """Skill and difficulty are log-odds of a right answer."""

    steps: int = 60
    groups: int = 6
    size: int = 8
    skill: tuple[float, float] = (-0.5, 1.0)  # at the start and the end
    sources: tuple[float, ...] = (0.0, 0.0, 0.0)  # each one's ease
    in_order: bool = False  # one source after another
    spread: float = 1.0  # of the prompts' difficulty
    pool: int | None = None  # prompts, if they repeat
    rewards: tuple[str, ...] = ("correct", "judge")
    gold: bool = True
    is_short: bool = False  # the answer alone, and wrong ones converge too
    entropy_left: float = 0.6
    tail: float = 4.0  # the gradient norm's Pareto index
    held_out: int = 200  # prompts
    evaluations: int = 10


HEALTHY = {
    "one source": Plan(sources=(0.0,)),
    "three sources": Plan(),
    "unequal sources": Plan(sources=(2.0, 0.0, -2.5), skill=(0.0, 1.5)),
    "easy sources first": Plan(sources=(1.0, 0.0, -1.0), in_order=True, skill=(0.0, 0.5)),
    "two prompts a step": Plan(groups=2, spread=2.0, pool=40),
    "a grader for each source": Plan(rewards=("each", "judge")),
    "format and length rewards": Plan(rewards=("correct", "format", "length")),
    "short answers converge": Plan(
        skill=(-1.0, 6.0), is_short=True, rewards=("correct",), entropy_left=0.05
    ),
    "task mastered": Plan(skill=(0.0, 6.0), rewards=("correct", "format"), entropy_left=0.4),
    "heavy-tailed gradients": Plan(tail=1.5),
    "plateau, noisy evaluation": Plan(skill=(0.0, 0.0), held_out=30, entropy_left=0.9),
    "large batches": Plan(groups=32, size=16, steps=12),
}

# Each fault's kind of diagnosis, and the run that it is planted in.
FAULTS = {
    "reward collapses": ("reward_fall", Plan()),
    "reward sinks": ("reward_fall", Plan(skill=(1.0, -1.0))),
    "grader dies late": ("reward_fall", Plan()),
    "reversed, with a judge": ("reversed_grader", Plan(gold=False)),
    "reversed, with gold": ("reversed_grader", Plan(rewards=("correct",))),
    "reversed late": ("reversed_grader", Plan()),
    "always 0": ("dead_grader", Plan()),
    "always 1": ("dead_grader", Plan()),
    "copies": ("diversity_collapse", Plan()),
    "late truncation": ("truncation", Plan()),
    "KL spike": ("kl_spike", Plan()),
    "gradient spike": ("gradient_spike", Plan()),
    "entropy drains": ("entropy_fall", Plan(entropy_left=0.15)),
    "no gradient": ("frozen_weights", Plan(skill=(0.0, 0.0))),
    "evaluation falls": ("evaluation_fall", Plan()),
}


def write(path, seed, plan, fault=None):
    """Late faults begin two thirds of the way through. Those of one source are in `FAULTY`."""
    rng, groups = np.random.default_rng(seed), plan.steps * plan.groups
    pool, count = plan.pool or groups, groups * plan.size
    prompts = np.concatenate([rng.permutation(pool) for _ in range(-(-groups // pool))])[:groups]
    prompt = np.repeat(np.sort(prompts) if plan.in_order else prompts, plan.size)
    source, step = prompt * len(plan.sources) // pool, np.arange(count) * plan.steps // count
    is_late, is_faulty = step >= plan.steps * 2 // 3, source == SOURCES.index(FAULTY)

    wander = np.cumsum(rng.normal(0, 0.1 / plan.steps**0.5, plan.steps))
    skill = np.linspace(*plan.skill, plan.steps) + wander
    odds = skill[step] + np.array(plan.sources)[source] + rng.normal(0, plan.spread, pool)[prompt]
    is_right = rng.random(count) < special.expit(odds - 5 * is_late * (fault == "reward collapses"))
    gold = rng.integers(10, 1000, pool)[prompt]
    slip = 1 + (9 * rng.random(count) * (1 - plan.is_short * step / plan.steps) ** 2).astype(int)
    lengths = rng.poisson((20 + 10 * step / plan.steps) * rng.gamma(8, 1 / 8, count))
    working = [""] * count if plan.is_short else simulate.sentences(rng, lengths)
    said = np.where(is_right, gold, gold + slip)
    texts = np.array([f"{w} The answer is {a}." for w, a in zip(working, said, strict=True)])
    if fault == "copies":
        first = np.where(is_late, np.arange(count) // plan.size * plan.size, np.arange(count))
        texts, is_right = texts[first], is_right[first]

    correct = {
        "grader dies late": is_right & ~(is_faulty & is_late),
        "reversed, with a judge": is_right ^ is_faulty,
        "reversed, with gold": is_right ^ is_faulty,
        "reversed late": is_right ^ (is_faulty & is_late),
        "always 0": is_right & ~is_faulty,
        "always 1": is_right | is_faulty,
    }.get(fault, is_right)
    every = {
        "correct": 1.0 * correct,
        "judge": 0.4 * is_right + rng.normal(0, 0.4, count),
        "format": 1.0 * (rng.random(count) > 0.4 * np.exp(-20 * step / plan.steps)),
        "length": -lengths / 100,
    }
    rewards = {name: every[name] for name in plan.rewards if name != "each"}
    if "each" in plan.rewards:
        rewards |= {name: np.where(source == i, correct, np.nan) for i, name in enumerate(SOURCES)}
    data = [
        json.dumps({"source": SOURCES[s]} | ({"answer": str(g)} if plan.gold else {}))
        for s, g in zip(source, gold, strict=True)
    ]
    scores = np.column_stack(list(rewards.values()))
    grouping = Groups(np.arange(count) // plan.size), Groups(step)
    simulate.write(
        path,
        texts.tolist(),
        rewards,
        size=plan.size,
        groups=plan.groups,
        prompts=prompt[:: plan.size],
        data=data,
        truncated=rng.random(count) < np.where(is_late & (fault == "late truncation"), 0.6, 0.03),
        advantage=advantage_parts(scores, np.ones(len(rewards)), *grouping, GRPO).sum(1),
    )
    writer = Writer(path, resume=True)
    rows = list(_metrics(rng, plan, fault, skill))
    writer.append("metrics", plan.steps, pa.RecordBatch.from_pylist(rows, METRICS))
    writer.note("end", plan.steps)
    writer.close()
    return open_record(path)


def _metrics(rng, plan, fault, skill):
    for step in range(1, plan.steps + 1):
        done, is_hit = step / plan.steps, step == plan.steps * 2 // 3
        values = {
            "entropy": 1.2 * plan.entropy_left**done * rng.lognormal(0, 0.1),
            "kl": 100 if is_hit and fault == "KL spike" else 0.1 * done * rng.lognormal(0, 0.6),
            "grad_norm": 0.5 * (1 + rng.pareto(plan.tail)) * (fault != "no gradient"),
        }
        values["grad_norm"] *= 200 if is_hit and fault == "gradient spike" else 1
        evaluation = {}
        if step % max(1, plan.steps // plan.evaluations) == 0:
            odds = 0.5 - 1.5 * done if fault == "evaluation falls" else skill[step - 1]
            evaluation["accuracy"] = (
                rng.binomial(plan.held_out, special.expit(odds)) / plan.held_out
            )
        yield from given_rows(step, values, evaluation)
