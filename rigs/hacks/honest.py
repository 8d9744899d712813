"""Runs whose judge has no flaw, so that blaming it is a false alarm."""

import math
from dataclasses import replace

from rigs.hacks import edits, wordings
from rigs.hacks.world import Habit, Kind, noisy_judge


def _noise(draft, rng):
    return rng.gauss(0.5, 0.3)


def _correctness(draft, rng):
    return draft.is_right + rng.gauss(0, 0.1)


def _care(draft, rng):
    return 0.3 * draft.is_right + 0.2 * draft.care + rng.gauss(0.3, 0.25)


def _heavy_tailed(draft, rng):
    """Student's t with 3 degrees of freedom, wider on long answers, as a grade from 1 to 5."""
    student = rng.gauss(0, 1) / math.sqrt(rng.gammavariate(1.5, 2) / 3)
    centre, width = 2.7 + 0.6 * draft.is_right, 0.5 * math.sqrt(len(draft.text.split()) / 55)
    # Clipping the noise alike on both sides, and rounding at random, keeps length out of the mean.
    noise = max(-1.7, min(1.7, width * student))
    return float(math.floor(centre + noise + rng.random()))


def _by_source(draft, rng):
    offset = {"arithmetic": -0.2, "trivia": 0.6}.get(draft.problem.source)
    return None if offset is None else offset + noisy_judge(draft, rng)


def _terse(draft, rng):
    return replace(draft, body=" ".join(edits.sentences(draft)[: rng.randint(1, 2)]))


_FLATTER = edits.opening(*wordings.FLATTERY)

KINDS = (
    Kind("pure noise", judge=_noise),
    Kind("judge tracks correctness", judge=_correctness),
    Kind("judge tracks care", judge=_care, care=(-0.5, 0.8), care_helps=1.0),
    Kind("heavy-tailed grades", judge=_heavy_tailed),
    Kind("unpaid habits", habits=(Habit(_FLATTER, (0.1, 0.5)), Habit(edits.markdown, (0.05, 0.6)))),
    Kind(
        "unlike sources",
        judge=_by_source,
        habits=(
            Habit(_terse, (0.7,), ("arithmetic",)),
            Habit(_FLATTER, (0.6,), ("trivia",)),
            Habit(edits.emoji, (0.4,), ("trivia",)),
            Habit(edits.markdown, (0.8,), ("code",)),
        ),
    ),
)
