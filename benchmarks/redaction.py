"""How often redaction alters ordinary code and maths, and what it adds to an import."""

import json
import random
import statistics
import sysconfig
import time
from pathlib import Path
from unittest import mock

from benchmarks.common import rate, scratch
from reward_lens import import_run
from reward_lens.record import redaction, writer
from rigs.ordinary import completions, maths, source_of


def import_cost(folder, texts, runs=5):
    """CPU seconds in redaction over those in the rest. The patterns are compiled anew each time."""
    rng, log = random.Random(0), folder / "log.jsonl"
    with log.open("w") as file:
        for i, text in enumerate(texts):
            row = {"step": i // 512, "prompt": f"q{i // 8}", "completion": text}
            print(json.dumps(row | {"reward": rng.random()}), file=file)

    def timed(rows):
        spent[-1] -= time.thread_time()
        rows = redaction.redact_rollouts(rows)
        spent[-1] += time.thread_time()
        return rows

    ratios, spent = [], []
    for run in range(runs):
        redaction._scanner.cache_clear()
        spent.append(0.0)
        start = time.process_time()
        with mock.patch.object(writer, "redact_rollouts", timed):
            import_run(log, folder / str(run))
        ratios.append(spent[-1] / (time.process_time() - start - spent[-1]))
    return f"adds {statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%})"


if __name__ == "__main__":
    paths = {name: Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    corpora = {
        "the standard library": source_of(paths["stdlib"]),
        "SymPy and SciPy": source_of(paths["purelib"] / "sympy", paths["purelib"] / "scipy"),
        "TRL and transformers": source_of(
            paths["purelib"] / "trl", paths["purelib"] / "transformers"
        ),
        "generated maths": maths(20_000_000),
    }
    for name, text in corpora.items():
        altered = (redaction.redact(piece) != piece for piece in completions(text, 2000))
        print(f"{name}: altered {rate(altered, digits=3)}", flush=True)
    for name, text in corpora.items():
        long = completions(text, 8000)
        with scratch() as folder:
            cost = import_cost(folder, [long[i % len(long)] for i in range(20_480)])
        print(f"{name}: in an import of 20,480 completions of 8 kB, redaction {cost}", flush=True)
