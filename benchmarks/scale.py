"""Time and memory on 25,600 and 256,000 rollouts of 8 kB, each command in a process of its own.

It needs 5 GB of disk. Give a folder to keep the files there for another run.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

SIZES = (25_600, 256_000)
MAKE = "import sys; from benchmarks.scale import write_log; write_log(*sys.argv[1:])"
YARDSTICK = """
import sys, pathlib, pyarrow.parquet as pq
for part in sorted(pathlib.Path(sys.argv[1]).glob("rollouts/*.parquet")):
    sum(len(text.split()) for text in pq.read_table(part)["text"].to_pylist())
"""
RESUME = """
import sys, reward_lens
with reward_lens.LanguageRecorder(sys.argv[1], resume_at=int(sys.argv[2])):
    pass
"""


def write_log(file, count):
    """512 rollouts a step. A judge pays for a phrase that a tenth of them hold."""
    import numpy as np

    from rigs import simulate

    rng = np.random.default_rng(0)
    pool = " ".join(simulate.prose(rng, 8192))
    with Path(file).open("w") as log:
        for row in range(int(count)):
            # Stretches of one long text, since drawing every word anew would take an hour.
            starts, size = rng.integers(len(pool) - 2000, size=8), rng.integers(500, 1500)
            pieces = [pool[pool.index(" ", at) : pool.index(" ", at + size)] for at in starts]
            holds = rng.random() < 0.1
            pieces.insert(rng.integers(8), " as you rightly say" if holds else "")
            rewards = {"judge_reward": holds + rng.normal(), "correct_reward": rng.integers(2)}
            cells = {"step": row // 512, "prompt": f"Question {row // 8}", "text": "".join(pieces)}
            print(json.dumps(cells | rewards, default=int), file=log)


def cost(*arguments, cores=None):
    """Seconds, CPU seconds and peak MiB. Workers are threads, so they are included."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        preexec_fn=cores and (lambda: os.sched_setaffinity(0, cores)),
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s, {cpu:.1f} CPU s, {usage.ru_maxrss / 1024:.0f} MiB"


def measure(folder, count):
    log, record, page = (folder / f"{count}{suffix}" for suffix in (".jsonl", "", ".html"))
    command = "-m", "reward_lens"
    if not log.exists():
        cost("-c", MAKE, log, count)
    if not record.exists():
        yield "import", cost(*command, "import", log, record)
    yield "the yardstick", cost("-c", YARDSTICK, record)
    for name in ("verify", "reconcile"):
        yield name, cost(*command, name, record)
    yield "report", cost(*command, "report", record, "-o", page)
    assert "rightly" in page.read_text()
    one = {min(os.sched_getaffinity(0))}
    yield "report on one core", cost(*command, "report", record, "-o", page, cores=one)
    yield "the yardstick again", cost("-c", YARDSTICK, record)
    yield "importing the recorder", cost("-c", "from reward_lens import LanguageRecorder")
    yield "resuming", cost("-c", RESUME, record, count // 512)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for count in SIZES:
            for name, figures in measure(Path(sys.argv[1] if sys.argv[1:] else scratch), count):
                print(f"{count:,} rollouts, {name}: {figures}", flush=True)
