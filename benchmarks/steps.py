"""Time whole steps of each kind in pairs, and work out a run's total from the default plan.

A plain and an audited trainer take turns, step by step. They sample the same rollouts, so each
pair does the same training and meets the same load on the machine.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from transformers import TrainerCallback

from reward_lens import AuditCallback
from reward_lens.probe import weights
from reward_lens.probe.passes import RandomState
from reward_lens.probe.sheet import Sheet
from reward_lens.recorder import schedule
from reward_lens.tap.trl import probing

# The first step warms up. `rescue` scores one rollout in a pass of its own.
KINDS = ["first", *["ride"] * 3, "budget", "ride", "rescue", "ride", "end", "idle", "idle"]


class Turns(TrainerCallback):
    def __init__(self, clock, is_first):
        self.clock, self.seconds, self.turn = clock, [], threading.Semaphore(int(is_first))

    def begin(self):
        self.turn.acquire()
        self.mark = self.clock()

    def hand_over(self, args, state, control, model, **_):
        self.seconds.append(self.clock() - self.mark)
        draws = RandomState(weights.trainable(model))
        self.other.turn.release()
        self.begin()
        draws.restore()

    on_train_begin = on_step_end = hand_over

    def train(self, trainer):
        self.begin()
        try:
            trainer.train()
            self.seconds.append(self.clock() - self.mark)
        finally:
            self.other.turn.release(len(KINDS) + 2)


def timed(build, folder, clock):
    """The seconds of the start, each step and the end, plain and audited, and the plan's costs."""
    count, audit = len(KINDS), AuditCallback(digest_every=len(KINDS) + 1)
    plan = schedule.Plan(count + 1, range(KINDS.index("end")), {KINDS.index("budget")})

    def draw_more(sheet, share, seed, draw=Sheet.draw_more):
        if KINDS[seed] == "budget":
            return draw(sheet, share, seed)
        silent.append(1 - sheet.is_scored.mean())
        return np.arange(KINDS[seed] == "rescue")

    turns, silent = (Turns(clock, True), Turns(clock, False)), []
    turns[0].other, turns[1].other = reversed(turns)
    trainers = [build(folder / "plain", turns[:1], count)]
    trainers += [build(folder / "audited", [audit, turns[1]], count)]
    with (
        mock.patch.object(probing, "plan_probes", return_value=plan._replace(rescued=0)) as planned,
        mock.patch.object(Sheet, "draw_more", draw_more),
        ThreadPoolExecutor(2) as pool,
    ):
        list(pool.map(Turns.train, turns, trainers))
    assert not audit.record.events("fault")
    digests = {weights.digest(weights.trainable(trainer.model)) for trainer in trainers}
    facts = f"equal weights {len(digests) == 1}, {np.mean(silent):.0%} of rollouts silent"
    return np.array([turn.seconds for turn in turns]), planned.call_args.args[2], trainers[1], facts


def report(build, folder, clock):
    """The last step is an idle one with a digest."""
    (plain, audited), costs, trainer, facts = timed(build, folder, clock)
    start, *extra, digest, end = audited - plain
    step, kinds = np.median(plain[2:-1]), np.array(KINDS[:-1])
    added = {kind: np.mean(np.array(extra)[kinds == kind]) for kind in set(KINDS)}
    rides = np.array(extra)[kinds == "ride"]
    yield f"a step takes {step:.2f} s; {facts}"
    yield f"  each adds {dict(zip(KINDS, np.round([*extra, digest], 2).tolist(), strict=True))}"
    yield f"  rides add {rides.round(2).tolist()}; the start {start:.2f} s and the end {end:.2f} s"
    error = rides.std(ddof=1) / np.sqrt(len(rides))
    size = weights.size(weights.trainable(trainer.model))
    rollouts, stride = trainer.args.generation_batch_size, schedule.digest_stride("auto", size)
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
