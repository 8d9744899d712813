"""The groups in which a diagnosis is plainest to see."""

import numpy as np

from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.frame.answers import ANSWER, INSIDE
from reward_lens.measure.frame.blocks import floats
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.slices import groups_in

SHOWN = 3


def examples_of(run: Run, diagnosis: Diagnosis) -> tuple[int, ...]:
    """The id of a rollout in each. Among equals the latest come first."""
    steps = run.steps[run.by_step.index]
    first, last = diagnosis.steps or (steps[0], steps[-1])
    is_inside = groups_in(run.rows, run.groups, diagnosis.where)
    is_inside = is_inside & (first <= steps) & (steps <= last)
    order = np.argsort(np.nan_to_num(_plainness(run, diagnosis)), kind="stable")[::-1]
    return tuple(run.ids[run.groups.starts[order[is_inside[order]][:SHOWN]]].tolist())


def _plainness(run: Run, diagnosis: Diagnosis) -> np.ndarray:
    groups, facts = run.groups, diagnosis.facts
    scores = dict(zip(run.rewards, run.scores.T, strict=True))
    own = [scores[name] for name in diagnosis.subject if name in scores]

    def agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return groups.sum(groups.centre(first) * groups.centre(second))

    match diagnosis.kind:
        case "reversed_grader" if facts["is_column"]:
            return -agreement(own[0], floats(run.rows[ANSWER + facts["witness"]]))
        case "reversed_grader":
            return -agreement(own[0], scores[facts["witness"]])
        case "conflict" if len(own) == 2:
            return -agreement(*own)
        case "loose_grader":
            return agreement(own[0], floats(run.rows[INSIDE + facts["column"]]))
        case "dead_grader" if facts["column"]:
            return groups.spread(floats(run.rows[ANSWER + facts["column"]]))
        case "missing_reward" if own:
            return groups.sum(np.isnan(own[0]))
        case "infinite_reward":
            return groups.sum(run.broken)
        case "truncation":
            return groups.mean(floats(run.rows["truncated"]))
        case "diversity_collapse":
            return -run.diversity
        case "tied_groups":
            return 1.0 * run.tied
    return np.zeros(len(groups))
