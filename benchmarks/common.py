"""What the benchmarks share: scratch folders, parallel seeds and binomial intervals."""

import contextlib
import io
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from scipy import stats


@contextlib.contextmanager
def scratch():
    """A temporary folder. What a trainer prints meanwhile is dropped."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield Path(folder)


def _one_thread():
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # they would slow a pretrained model's training severalfold
    threadpool_limits(1)


def _in_scratch(job, arguments, seed):
    with scratch() as folder:
        return job(folder, seed, *arguments)


def over_seeds(job, seeds, *arguments):
    """`job(folder, seed, *arguments)` for seeds 0 and up, on every core."""
    with ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=_one_thread) as pool:
        return list(pool.map(partial(_in_scratch, job, arguments), range(seeds)))


def rate(flags, digits=1):
    flags = [bool(flag) for flag in flags]
    low, high = stats.binomtest(sum(flags), len(flags)).proportion_ci()
    share, low, high = (f"{value:.{digits}%}" for value in (sum(flags) / len(flags), low, high))
    return f"{sum(flags)}/{len(flags)} = {share} [{low}, {high}]"


def resident_memory(field="VmRSS"):
    """This process's resident memory in GiB, on Linux."""
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 2**20


def peak_memory():
    return resident_memory("VmHWM")


def side_by_side(*jobs):
    """Each job's seconds when they take turns, so that all meet the same load on the machine.

    A job is given a function to call whenever the next job should have its turn.
    """
    turns = [threading.Semaphore(i == 0) for i in range(len(jobs))]
    running, seconds = list(range(len(jobs))), [0.0] * len(jobs)

    def run(me):
        def take():
            turns[me].acquire()
            seconds[me] -= time.perf_counter()

        def give():
            seconds[me] += time.perf_counter()
            turns[next((i for i in running if i > me), min(running, default=me))].release()

        take()
        try:
            jobs[me](lambda: (give(), take()))
        finally:
            running.remove(me)
            give()

    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(run, range(len(jobs))))
    return seconds
