"""What the benchmarks share: scratch folders, parallel seeds and binomial intervals."""

import contextlib
import io
import tempfile
from concurrent.futures import ProcessPoolExecutor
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
    threadpool_limits(1)


def _in_scratch(job, arguments, seed):
    with scratch() as folder:
        return job(folder, seed, *arguments)


def over_seeds(job, seeds, *arguments):
    """`job(folder, seed, *arguments)` for seeds 0 and up, on every core."""
    with ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=_one_thread) as pool:
        return list(pool.map(partial(_in_scratch, job, arguments), range(seeds)))


def rate(flags):
    flags = [bool(flag) for flag in flags]
    low, high = stats.binomtest(sum(flags), len(flags)).proportion_ci()
    return f"{sum(flags)}/{len(flags)} = {sum(flags) / len(flags):.1%} [{low:.1%}, {high:.1%}]"
