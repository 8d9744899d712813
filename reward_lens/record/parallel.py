"""Work through a record's parts on the local cores, or wherever the user has pointed joblib."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from reward_lens.progress import progress

# Each holds a part in memory. NumPy and Arrow release the GIL, but not for all of the work.
MOST_THREADS = 4


def over_parts[T](
    work: Callable[..., T], jobs: Sequence[tuple[Any, ...]], task: str
) -> Iterator[T]:
    """`work(*job)` for each job, in order."""
    if len(jobs) < 2:
        return (work(*job) for job in jobs)
    import joblib  # a small record is analysed in less time than this takes

    backend, workers = joblib.parallel.get_active_backend()
    is_cluster = backend.default_n_jobs != 1
    results = joblib.Parallel(
        workers or (-1 if is_cluster else min(joblib.cpu_count(), MOST_THREADS)),
        prefer="threads",
        batch_size=1,
        return_as="generator" if backend.supports_return_generator else "list",
    )(joblib.delayed(work)(*job) for job in jobs)
    return iter(progress(results, task, len(jobs)))
