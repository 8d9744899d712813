"""Reset seeds. Each purpose has a range of its own, so that nothing is judged on what chose it."""

from collections.abc import Collection, Mapping
from itertools import combinations

from reward_lens.errors import InputError

EVALUATION = range(20_000_000, 20_000_100)  # every reported return
LEARNING = range(30_000_000, 30_100_000)  # the learned symbolizer
EVIDENCE = range(31_000_000, 31_100_000)  # its banks
VALIDATION = range(32_000_000, 32_000_400)  # every choice
FRESH = range(33_000_000, 33_100_000)  # fidelity, agreement and the critics' check
EXPLORATION = range(34_000_000, 34_100_000)  # the critics, where there are no training records

RESERVED = {
    "evaluation": EVALUATION,
    "learning": LEARNING,
    "evidence": EVIDENCE,
    "validation": VALIDATION,
    "fresh states": FRESH,
    "exploration": EXPLORATION,
}


def block(reserved: range, index: int) -> range:
    """One policy's thousand seeds within a range."""
    return reserved[index % (len(reserved) // 1000) * 1000 :][:1000]


def require_disjoint(others: Mapping[str, Collection[int]]) -> None:
    """Check these seeds against each other and the reserved ranges."""
    for (name, seeds), (other, theirs) in combinations({**others, **RESERVED}.items(), 2):
        if isinstance(seeds, range) and isinstance(theirs, range):
            seeds = range(max(seeds.start, theirs.start), min(seeds.stop, theirs.stop))
        if shared := [seed for seed in seeds if seed in theirs][:1]:
            raise InputError(
                f"Reset seed {shared[0]:,} serves both {name} and {other}. Train with other seeds."
            )
