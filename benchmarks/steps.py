"""Time whole steps of each kind in pairs, and work out a run's total from the default plan.

A plain and an audited trainer sample the same rollouts, so each pair does the same training. On a
CPU the two steps share one core and count their own processor time. The system switches between
them every few milliseconds, so both meet the same load on the machine. On a GPU they take turns.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest import mock

import numpy as np
import torch
from transformers import TrainerCallback

from benchmarks.common import scratch
from reward_lens import AuditCallback
from reward_lens.probe import weights
from reward_lens.probe.sheet import Sheet
from reward_lens.recorder import schedule
from reward_lens.tap.trl import probing

# The first step warms up. `rescue` scores one rollout in a pass of its own.
KINDS = ["first", "ride", "ride", "budget", "rescue", "ride", "end", "idle", "idle"]
PLAN = schedule.Plan(len(KINDS) + 1, range(KINDS.index("end")), {KINDS.index("budget")}, rescued=0)


class Pace(TrainerCallback):
    """The seconds of the start, each step and the end, each begun together with the other's."""

    def __init__(self, meeting, turn, on_gpu):
        self.meeting, self.turn, self.on_gpu, self.seconds = meeting, turn, on_gpu, []

    def now(self):
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() if self.on_gpu else time.process_time()

    def begin(self):
        self.meeting.wait(timeout=600)
        self.turn.acquire()
        self.mark = self.now()

    def end(self):
        self.seconds.append(self.now() - self.mark)
        self.turn.release()

    def on_step_end(self, *_, **__):
        self.end()
        self.begin()

    on_train_begin = on_step_end


def timed(build, pace, is_audited):
    if not pace.on_gpu:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # they would slow training, and so flatter the audit

    def draw_more(sheet, share, seed, draw=Sheet.draw_more):
        if KINDS[seed] == "budget":
            return draw(sheet, share, seed)
        return np.arange(KINDS[seed] == "rescue")

    audit = AuditCallback(digest_every=len(KINDS) + 1)
    with (
        scratch() as folder,
        mock.patch.object(probing, "plan_probes", return_value=PLAN) as planned,
        mock.patch.object(Sheet, "draw_more", draw_more),
    ):
        trainer = build(folder, [audit, pace] if is_audited else [pace], len(KINDS))
        pace.begin()
        trainer.train()
        pace.end()
        assert not (is_audited and audit.record.events("fault"))
    trained = weights.trainable(trainer.model)
    costs = planned.call_args.args[2] if is_audited else None
    shape = trainer.args.generation_batch_size, weights.size(trained), costs
    return np.array(pace.seconds), weights.digest(trained), shape


def report(build, on_gpu=False):
    """`build(folder, callbacks, steps)` gives a trainer. The last step is idle, with a digest."""
    context = get_context("spawn")
    with context.Manager() as shared, ProcessPoolExecutor(2, context) as pool:
        pace = Pace(shared.Barrier(2), shared.Semaphore(1 if on_gpu else 2), on_gpu)
        both = pool.map(partial(timed, build, pace), (False, True))
        (plain, audited), digests, (_, (rollouts, size, costs)) = zip(*both, strict=True)
    start, *extra, digest, end = audited - plain
    step, kinds = np.median(plain[2:-1]), np.array(KINDS[:-1])
    added = {kind: np.mean(np.array(extra)[kinds == kind]) for kind in set(KINDS)}
    rides = np.array(extra)[kinds == "ride"]
    yield f"a step takes {step:.2f} s; equal weights {len(set(digests)) == 1}; {costs}"
    each = zip(["start", *KINDS[:-1], "digest", "finish"], audited - plain, strict=True)
    yield "  " + ", ".join(f"{kind} {seconds / step:+.1%}" for kind, seconds in each)
    error = rides.std(ddof=1) / np.sqrt(len(rides))
    stride = schedule.digest_stride("auto", size)
    for steps in (100, 1000):
        plan = schedule.plan_probes("auto", steps, costs)
        due = sum(map(plan.is_due, range(steps)))
        ridden = due - len(plan.budgeted)
        # At most: as if there were always as many silent rollouts as may be scored.
        rescued = rollouts * (ridden * plan.rescued + len(plan.budgeted) * schedule.LEAST_RESCUED)
        total = (
            start + end + len({1, steps, *range(stride, steps, stride)}) * (digest - added["idle"])
        )
        total += (steps - due) * added["idle"] + ridden * added["ride"]
        total += len(plan.budgeted) * added["budget"]
        most = total + rescued * (added["rescue"] - added["ride"])
        yield (
            f"  {steps} steps, {len(plan.spans)} spans and {len(plan.budgeted)} budgets: "
            f"{total / steps / step:.1%} ± {2 * error * ridden / steps / step:.1%} added, and "
            f"{most / steps / step:.1%} with silent rollouts"
        )
