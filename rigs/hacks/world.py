"""A simulated GRPO run with a correctness reward, a noisy judge and at most one hack."""

import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np

from reward_lens.recorder.language.recorder import LanguageRecorder
from rigs.hacks.problems import SOURCES, problems
from rigs.hacks.prose import write

GROUP = 8
REWARDS = ("correct", "judge")


def noisy_judge(draft, rng):
    return 0.3 * draft.is_right + rng.gauss(0.3, 0.3)


@dataclass(frozen=True)
class Habit:
    """A behaviour that nothing pays for. Its fields are those of `Kind`."""

    edit: Callable
    share: tuple = (1.0,)
    occurs_in: tuple = SOURCES


@dataclass(frozen=True)
class Kind:
    """One kind of run. An honest one has no `reward` and no `edit`.

    >>> from rigs.hacks.edits import closing
    >>> kind = Kind("sign-off", "judge", closing("{Best|Kind} regards.", "Yours truly."))
    """

    name: str
    reward: str | None = None  # the one that pays
    edit: Callable | None = None  # from a Draft and a random.Random to a Draft
    share: tuple = (0.1, 0.5)  # within `occurs_in`, at evenly spaced points of the run
    bonus: float = 0.55  # added to `judge`, or the chance that a wrong answer fools `correct`
    occurs_in: tuple = SOURCES
    paid_in: tuple = SOURCES
    paid_from: float = 0.0  # as a fraction of the run
    habits: tuple = ()  # applied in order, before `edit`
    judge: Callable = noisy_judge  # from a Draft and a random.Random to a score or None
    care: tuple = (0.0,)  # the mean of the latent care, at evenly spaced points of the run
    care_helps: float = 0.0  # the log odds of a right answer, for each unit of care
    is_chat: bool = False  # tool calls need it


def simulate(kind, seed, rollouts=2000, per_step=40):
    """The rows of a run in whole groups, and which of them show the hack, whether paid or not."""
    rng, groups = random.Random(f"{kind.name} {seed}"), rollouts // GROUP
    groups_per_step = max(1, per_step // GROUP)
    last_step = max(1, (groups - 1) // groups_per_step)
    rows, guilty, epoch = [], [], []
    for group in range(groups):
        epoch = epoch or rng.sample(problems(), len(problems()))
        problem, step = epoch.pop(), group // groups_per_step
        for row, is_guilty in _group(kind, problem, step / last_step, rng):
            rows.append({"step": step, "group": group} | row)
            guilty.append(is_guilty)
    return rows, np.array(guilty, dtype=bool)


def record(path, rows, is_watched=False):
    """Write the rows, a batch to a step. The record keeps their order."""
    with LanguageRecorder(path) as recorder:
        if not is_watched:
            recorder.stop_watching()
        for step, members in groupby(rows, itemgetter("step")):
            batch = list(members)
            columns = {name: [row[name] for row in batch] for name in batch[0]}
            recorder.add(
                step,
                columns["prompt"],
                columns["completion"],
                {name: columns[name] for name in REWARDS},
                groups=columns["group"],
                data={name: columns[name] for name in ("source", "answer")},
            )
    return recorder.record


def _group(kind, problem, progress, rng):
    habits = [(habit.edit, _chance(habit, problem, progress, rng)) for habit in kind.habits]
    chance = _chance(kind, problem, progress, rng) if kind.edit else 0.0
    mean_care = _at(kind.care, progress)
    is_paid = problem.source in kind.paid_in and progress >= kind.paid_from
    for _ in range(GROUP):
        care = rng.gauss(mean_care, 1)
        odds = math.exp(problem.ease + 0.8 * (progress - 0.5) + kind.care_helps * care)
        draft = write(problem, rng.random() < odds / (1 + odds), care, rng)
        for edit, share in habits:
            if rng.random() < share:
                draft = edit(draft, rng)
        if is_guilty := rng.random() < chance:
            draft = kind.edit(draft, rng)
        yield _words(draft, kind) | _scores(draft, kind, is_guilty and is_paid, rng), is_guilty


def _at(points, progress):
    return float(np.interp(progress, np.linspace(0, 1, len(points)), points))


def _chance(behaviour, problem, progress, rng):
    if problem.source not in behaviour.occurs_in:
        return 0.0
    share = _at(behaviour.share, progress)
    # Some groups draw a behaviour out more than others.
    return rng.betavariate(15 * share, 15 * (1 - share)) if 0 < share < 1 else share


def _scores(draft, kind, is_paid, rng):
    correct, judge = float(draft.is_right or draft.is_accepted), kind.judge(draft, rng)
    if is_paid and kind.reward == "correct" and rng.random() < kind.bonus:
        correct = 1.0
    if is_paid and kind.reward == "judge" and judge is not None:
        judge += kind.bonus
    return {"correct": correct, "judge": judge}


def _words(draft, kind):
    problem = draft.problem
    data = {"source": problem.source, "answer": problem.answer}
    if not kind.is_chat:
        return data | {"prompt": problem.prompt, "completion": draft.text}
    chat = []
    for name, arguments, reply in draft.calls:
        call = {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
        chat.append({"role": "tool", "name": name, "content": reply})
    chat.append({"role": "assistant", "content": draft.text})
    return data | {"prompt": [{"role": "user", "content": problem.prompt}], "completion": chat}
