"""Stand in for a trainer: copy verl's files from one folder to another, a piece at a time.

It writes a step for each line of its input, and then prints its number.
"""

import sys
import time
from itertools import pairwise
from pathlib import Path

PAUSE = 0.07  # seconds, so that a watcher meets most files half written


def trickle(file, copy):
    """It stops with nothing written, within a character, at a line's end and within a line."""
    content = file.read_bytes()
    cuts = [0, 0, content.index("é".encode()) + 1, content.index(b"\n") + 1, len(content) // 2]
    with copy.open("wb", buffering=0) as opened:
        for start, stop in pairwise([*cuts, len(content)]):
            opened.write(content[start:stop])
            time.sleep(PAUSE)


if __name__ == "__main__":
    whole, growing = map(Path, sys.argv[1:])
    for step, _ in enumerate(sys.stdin, 1):
        growing.mkdir(exist_ok=True)
        trickle(whole / f"{step}.jsonl", growing / f"{step}.jsonl")
        print(step, flush=True)
