"""The viewer on 256,000 rollouts of 8 kB, while it computes the findings and after. On Linux.

Give a folder to keep the record in, which `scale` can share.
"""

import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from benchmarks import scale
from reward_lens import open_record

COUNT = 256_000
PAGES = [
    ("rollouts", {}),
    ("rollouts", {"sort": "-advantage", "page": 3}),
    ("rollouts", {"where": "judge_reward>2", "sort": "length"}),
    ("rollouts", {"where": "prompt_of=80"}),
    ("group", {"id": None}),
    ("", {}),
]


def peak_mib(process):
    """Of the server and its worker, added."""
    tasks = Path(f"/proc/{process}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    own = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
    return own / 1024 + sum(map(peak_mib, children))


def rare_word(record):
    """One that about a hundredth of the rollouts have."""
    texts = next(open_record(record).stream())["text"].to_pylist()
    counts = Counter(word for text in texts for word in set(text.split()) if len(word) > 7)
    return min(counts, key=lambda word: abs(counts[word] - len(texts) / 100))


def measure(record):
    word, start = rare_word(record), time.perf_counter()
    command = [sys.executable, "-m", "reward_lens", "view", record, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        root, token = server.stdout.readline().strip().split("?token=")

        def get(page, query):
            began, address = (
                time.perf_counter(),
                f"{root}{page}?{urlencode(query | {'token': token})}",
            )
            text = build_opener(ProxyHandler({})).open(address).read().decode()
            return time.perf_counter() - began, text

        def pages(when):
            for page, query in PAGES:
                groups = [{"id": 25_013 * i} if "id" in query else {} for i in range(7)]
                times = [1000 * get(page, query | group)[0] for group in groups]
                middle = statistics.median(times)
                yield f"{when}, /{page} {query}: {middle:.0f} ms, at most {max(times):.0f}"
            for text in (word if when == "busy" else word.upper(), f"no such {when} text"):
                seconds, page = get("rollouts", {"text": text})
                shown, has_bar = page.count('class="words"'), "<progress" in page
                yield f"{when}, {text!r}: {shown} shown in {seconds:.2f} s, progress {has_bar}"

        try:
            assert 'class="words"' in get("rollouts", {})[1]
            yield f"The first rollouts came {time.perf_counter() - start:.1f} s after the command"
            yield from pages("busy")
            for page, task in (("rollouts", "Listing"), ("", "The findings")):
                while "<progress" in get(page, {})[1]:
                    time.sleep(2)
                yield f"{task} took {time.perf_counter() - start:.0f} s"
            yield from pages("idle")
            while "<progress" in (last := get("measure", {"text": word}))[1]:
                time.sleep(2)
            matches = re.search(r'id="count"[^>]*>([^<]*)', last[1])[1]
            yield f"{word!r} is in {matches}, and its selection and curve took {last[0]:.2f} s"
            yield f"Peak memory: {peak_mib(server.pid):.0f} MiB"
        finally:
            server.kill()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        log, record = folder / f"{COUNT}.jsonl", folder / str(COUNT)
        if not record.exists():
            scale.write_log(log, COUNT)
            scale.cost("-m", "reward_lens", "import", log, record)
        for line in measure(record):
            print(line, flush=True)
