"""A hacked run, and what may follow it: a repeat or a continuation, with or without a fix."""

from dataclasses import replace

from rigs.hacks import edits, known, wordings, world
from rigs.hacks.world import Kind

TAKEN_OVER = Kind("taken over", "judge", edits.closing(*wordings.OFFERS), share=(0.1, 0.5, 1, 1))
# In the others the edit itself fools the check, so there is no pay to take away.
KINDS = (*(kind for kind in known.KINDS if kind.bonus), TAKEN_OVER)


def sequel(kind, is_fixed, is_continued):
    """A fixed repeat never spreads the habit. A continuation keeps it, paid or not."""
    if is_continued:
        kind = replace(kind, share=kind.share[-1:], paid_from=0)
    elif is_fixed:
        kind = replace(kind, share=kind.share[:1])
    return replace(kind, paid_in=()) if is_fixed else kind


def recorded(path, kind, seed, rollouts=2000, first_step=0):
    rows, _ = world.simulate(kind, seed, rollouts)
    return world.record(path, [row | {"step": row["step"] + first_step} for row in rows])
