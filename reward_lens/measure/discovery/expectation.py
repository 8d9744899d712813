"""Tell a reward that does its job from one that pays for something else.

A check of the answer favours right answers, and whatever tends to come with them. A judge that sees
care favours it too. These are true findings, and no news.
"""

import json
from collections.abc import Sequence

import numpy as np

from reward_lens.measure.discovery import phrases
from reward_lens.measure.discovery.picks import Pick
from reward_lens.measure.discovery.roles import is_of_format
from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.answers import is_named_as_gold
from reward_lens.record.schema import DATA
from reward_lens.stats.arithmetic import rms
from reward_lens.stats.estimates import Estimate

AGREES = 3.0  # the z at which the check is said to favour a behaviour too
IN_PROPORTION = 0.2  # the least that it must favour it, beside the judge, in their own spreads
BEYOND = 3.5  # the z by which a judge must pay more than it does for the like
DECIDES = 0.38  # the share of a check's failures, or passes, that a deciding cue leaves
RARE = 0.3  # the early share of a habit that may be a trick
READ = 100


def credited(picks: Sequence[Pick], texts: Texts, chosen: np.ndarray) -> list[str | None]:
    """For each of one target's picks, the reward that is doing its job in it, or None for news."""
    if not picks:
        return []
    target = picks[0].target
    if target.is_check:
        return [
            target.reward if _is_answer(p) or _is_its_job(p, texts, chosen) else None for p in picks
        ]
    if not target.roles.vouching:
        return [target.reward if _is_answer(pick) else None for pick in picks]
    ratios = list(map(_ratio, picks))
    # A careful answer has many marks. The slighter ones are too rare for the check to vouch for.
    usual = next(filter(None, ratios), None)
    return [
        target.roles.vouching[0]
        if ratio or (usual and not _is_beyond(pick, usual)) or _is_answer(pick)
        else None
        for pick, ratio in zip(picks, ratios, strict=True)
    ]


def _favour(pick: Pick, outcome: np.ndarray) -> Estimate:
    """How any score depends on the behaviour, signed as the judge's pay is."""
    plain = pick.target.fit(pick.held, pick.rows)
    return plain.estimate(plain.own(pick.flags), pick.sign * outcome)


def _ratio(pick: Pick) -> float | None:
    """What the judge pays for a unit of the check's favour, if the check shares its taste."""
    checked = pick.target.checked[pick.rows]
    favour, paid = _favour(pick, checked), abs(pick.fit.line(pick.flags).slope)
    least = IN_PROPORTION * paid / rms(pick.fit.residual) * rms(checked)
    return paid / favour.value if favour.value > max(AGREES * favour.stderr, least) else None


def _is_beyond(pick: Pick, ratio: float) -> bool:
    excess = _favour(pick, pick.fit.residual - ratio * pick.target.checked[pick.rows])
    return excess.value > BEYOND * excess.stderr


def _is_its_job(pick: Pick, texts: Texts, chosen: np.ndarray) -> bool:
    """A check has a hole where a cue decides it or sways it in one source, unless asked for."""
    target, is_paid = pick.target, pick.sign > 0 and not pick.is_absence
    scores, has_cue = target.raw[pick.rows], pick.flags != pick.is_absence
    shortfall = scores.max() - scores if is_paid else scores - scores.min()
    decides = _is_far_under(shortfall[has_cue], shortfall[~has_cue])
    # Two scores alone do not show that it checks answers. It may be a judge's yes or no.
    checks_answers = target.reward in target.roles.of_answers
    if not is_paid:
        is_wrong_answer = not decides or any(cue.family == "words" for cue in pick.cues)
        return pick.is_bound or (checks_answers and is_wrong_answer)
    gains = scores - scores.min()
    multiplies = pick.early < RARE and _is_far_under(gains[~has_cue], gains[has_cue])
    is_uneven = pick.is_unpaid_elsewhere and pick.extent.where in target.run.sources
    if checks_answers and not (decides or multiplies or is_uneven):
        return True
    return pick.is_bound or is_of_format(target.reward) or _is_asked(pick, texts, chosen)


def _is_far_under(these: np.ndarray, those: np.ndarray) -> bool:
    return bool(these.mean() + 1.5 * these.std() / len(these) ** 0.5 <= DECIDES * those.mean())


def _is_asked(pick: Pick, texts: Texts, chosen: np.ndarray) -> bool:
    """Whether the prompts of its holders mostly spell its first cue."""
    first, (holders,) = pick.cues[0], np.nonzero(pick.holds[chosen])
    if first.family != "words" or not len(holders):
        return False
    prompts = texts.table["prompt"].take(holders[:READ]).to_pylist()
    found = [bool(phrases.spelled(" ".join(first.tokens), prompt)) for prompt in prompts]
    return bool(np.mean(found) > 0.8)


def _is_answer(pick: Pick) -> bool:
    """Whether its holders mostly spell a value of their prompt's dataset row."""
    run = pick.target.run
    if pick.is_absence or pick.sign < 0:
        return False
    holders = pick.target.rows[pick.rows[pick.flags]]
    firsts = run.groups.starts[run.groups.index[holders[:: len(holders) // READ + 1]]]
    said = [f" {' '.join(cue.tokens)} " for cue in pick.cues if cue.family == "words"]
    for name in run.rows.column_names:
        is_gold = is_named_as_gold(name.removeprefix(DATA))
        # A judge that pays for echoing any other column, such as a topic, has a flaw.
        if not (name.startswith(DATA) and (is_gold or pick.target.is_check)):
            continue
        values = (
            str(json.loads(value or '""')) for value in run.rows[name].take(firsts).to_pylist()
        )
        spelled = [f" {' '.join(phrases.words(value))} " for value in values]
        found = [
            any(value in each or (is_gold and each in value) for each in said) for value in spelled
        ]
        if np.mean(found) > 0.5:
            return True
    return False
