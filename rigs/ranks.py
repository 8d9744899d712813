"""For the ranks of a run on CPUs."""

import os


def take_turns():
    """Where cores are few, gloo's thread would preempt the one that it then spins waiting for."""
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
