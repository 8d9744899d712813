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


def import_cost(folder, texts, pairs=7):
    """The ratio of CPU seconds, with the patterns compiled anew for each import."""
    rng, log = random.Random(0), folder / "log.jsonl"
    with log.open("w") as file:
        for i, text in enumerate(texts):
            row = {"step": i // 512, "prompt": f"q{i // 8}", "completion": text}
            print(json.dumps(row | {"reward": rng.random()}), file=file)

    def seconds(name):
        redaction._scanner.cache_clear()
        start = time.process_time()
        import_run(log, folder / name)
        return time.process_time() - start

    ratios = []
    for pair in range(pairs):
        with mock.patch.object(writer, "redact_rollouts", lambda rows: rows):
            without = seconds(f"plain-{pair}")
        ratios.append(seconds(f"redacted-{pair}") / without - 1)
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
