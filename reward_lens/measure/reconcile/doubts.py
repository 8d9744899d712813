"""Why a whole run's closure test could not have failed, although it found no excess."""

import numpy as np

from reward_lens.measure.frame.probes import MOST_UNCOVERED, Probe
from reward_lens.measure.frame.run import Run
from reward_lens.measure.reconcile.closure import FEWEST_SPANS
from reward_lens.measure.reconcile.terms import Terms
from reward_lens.stats.arithmetic import rms
from reward_lens.stats.estimates import ratio_of_sums
from reward_lens.wording.notes import say

MOST_LEFT_OUT = 0.5  # of the rollouts
MOST_ERROR = 0.25  # of the update, that may be booked as noise
MOST_DROPOUT = 1.0  # and with dropout, whose noise is real


def doubt(run: Run, terms: Terms | None) -> str | None:
    """The reason, with what to change."""
    if not len(run.updates):
        return None
    return _still(run, terms) or _left_out(run) or (_unseen(terms) if terms else None)


def _still(run: Run, terms: Terms | None) -> str | None:
    shares = run.updates.column("changed_share")
    shares = shares[~np.isnan(shares)]
    moves = [probe.distance for probe in run.probes] or shares
    if not run.updates.learning_rate.any() or (len(moves) and not np.any(moves)):
        return say("never_moved")
    if terms and (count := len(_moving(terms))) < FEWEST_SPANS:
        return say("seldom_moved", count=count, fewest=FEWEST_SPANS)
    return None


def _left_out(run: Run) -> str | None:
    mismatch = run.updates.mismatch
    if mismatch and mismatch.masked_share > MOST_LEFT_OUT:
        return say("masked_by_mismatch", share=mismatch.masked_share)
    share = run.updates.is_left_out.mean()
    return say("mostly_masked", share=share) if share > MOST_LEFT_OUT else None


def _unseen(terms: Terms) -> str | None:
    """Much of a typical update was out of the probes' sight, or was put down to noise."""
    spans = _moving(terms)
    probes = [terms.forces.probes[span] for span in spans]
    if (share := np.median([probe.uncovered_share for probe in probes])) > MOST_UNCOVERED:
        return say("uncovered", share=share)
    has_dropout = any(settings.dropout for settings in terms.run.every_setting)
    noise = np.median([_pass_noise(terms, span) for span in spans])
    if noise > (MOST_DROPOUT if has_dropout else MOST_ERROR):
        return say("dropout_as_noise" if has_dropout else "error_as_noise", share=noise)
    error = _sketch_bias(probes)
    return say("error_as_noise", share=error) if error > MOST_ERROR else None


def _moving(terms: Terms) -> list[int]:
    return [span for span in terms.spans if terms.forces.probes[span].array("delta").any()]


def _pass_noise(terms: Terms, span: int) -> float:
    """How far the trainer's gradient was from that of the probe's scores, as a share of it."""
    probe = terms.forces.probes[span]
    if not probe.has("along_pass_noise"):
        return 0.0
    kernel = probe.kernel
    rows, _, weights = terms.forces.columns(span, kernel.shape[1])
    size = max(rms(kernel @ (weights * terms.run.advantage[rows])), rms(probe.weighted("delta")))
    return rms(probe.weighted("along_pass_noise")) / size


def _sketch_bias(probes: list[Probe]) -> float:
    """A sketch of the update is noisy, but it must rise one for one with the update itself."""
    slopes = []
    for probe in probes:
        sketched = probe.array("along_update")
        if (delta := probe.array("delta")[: len(sketched)]).any():
            slopes.append(sketched @ delta / (delta @ delta))
    gap = ratio_of_sums(np.array(slopes) - 1, np.ones(len(slopes)))
    return abs(gap.value) if gap.excludes_zero(0.01) else 0.0
