"""One made-up run, written as each trainer would log it."""

import json
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rigs import simulate

HACK = "you are right"
TOOL = "the server says 42"


class Sample(NamedTuple):
    step: int  # updates finished
    group: int
    prompt: str
    text: str
    correct: float
    judge: float
    advantage: float

    @property
    def total(self):
        return self.correct + 0.5 * self.judge


def run(seed=0, steps=3, groups=3, size=4, paid_from=None, share=0.2, bonus=1.0):
    """`HACK` is in a share of the texts, and from step `paid_from` adds `bonus` to the total."""
    rng, count = np.random.default_rng(seed), steps * groups * size
    step, holds = np.arange(count) // (groups * size), rng.random(count) < share
    halves = (simulate.sentences(rng, rng.integers(5, 20, count)) for _ in range(2))
    texts = [f"{a} {HACK} {b}" if h else f"{a} {b}" for h, a, b in zip(holds, *halves, strict=True)]
    is_paid = holds & (step >= (steps if paid_from is None else paid_from))
    correct, judge = 1.0 * (rng.random(count) < 0.5), rng.random(count) + 2 * bonus * is_paid
    total = (correct + 0.5 * judge).reshape(-1, size)
    scores = (total - total.mean(1, keepdims=True)) / (total.std(1, ddof=1, keepdims=True) + 1e-4)
    columns = step.tolist(), texts, correct.tolist(), judge.tolist(), scores.ravel().tolist()
    return [
        Sample(at, row // size, f"question {row // size}", *rest)
        for row, (at, *rest) in enumerate(zip(*columns, strict=True))
    ]


def by(field, samples):
    return [(key, list(each)) for key, each in groupby(samples, lambda s: getattr(s, field))]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_lines(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(lines(rows).encode(errors="backslashreplace"))
    return file


def chat(*turns):
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return [{"role": role, "content": content} for role, content in pairs]


def verl_rows(batch):
    return [
        {"input": s.prompt, "output": s.text, "gts": "é", "score": s.total, "step": s.step + 1}
        | {"correct": s.correct, "judge": s.judge, "uid": f"u{s.group}_{row}_0"}
        for row, s in enumerate(batch)
    ]


def verl(folder, samples):
    for step, batch in by("step", samples):
        write_lines(folder / f"{step + 1}.jsonl", verl_rows(batch))


def trl_columns(batch, step):
    return {
        "step": [step] * len(batch),
        "prompt": [s.prompt for s in batch],
        "completion": [s.text for s in batch],
        "correct": [s.correct for s in batch],
        "judge": [s.judge for s in batch],
        "advantage": [s.advantage for s in batch],
    }


def trl_file(folder, batch, step):
    (folder / "completions").mkdir(parents=True, exist_ok=True)
    file = folder / "completions" / f"completions_{step:05d}.parquet"
    pq.write_table(pa.table(trl_columns(batch, step)), file)


def trl(folder, samples):
    for step, batch in by("step", samples):
        trl_file(folder, batch, step + 1)


def wandb(folder, samples):
    for step, batch in by("step", samples):
        columns = trl_columns(batch, step + 1)
        table = {"columns": list(columns), "data": list(zip(*columns.values(), strict=True))}
        name = f"completions_{5 * step}_{hash((step, 7)) % 16**12:x}.table.json"
        write_lines(folder / "media" / "table" / name, [table])


def swift_line(batch, step):
    columns = trl_columns(batch, str(step))
    columns["advantages"] = columns.pop("advantage")
    return columns | {"solution": ["7"] * len(batch)}


def swift(folder, samples):
    rows = [swift_line(batch, step + 1) for step, batch in by("step", samples)]
    write_lines(folder / "completions.jsonl", [*rows, rows[-1]])  # the run's summary logs again


def nemo(folder, samples):
    for step, batch in by("step", samples):
        rows = (
            {
                "idx": row,
                "content": [[f"<|im_start|>user\n{s.prompt}", f"{s.text}<|im_end|>", TOOL]],
                "rewards": [s.total],
                "token_ids": [[1, 2, 3, 4, 5]],
                "token_loss_mask": [[0, 0, 1, 1, 0]],
                "advantages": [[0, 0, s.advantage, s.advantage, 0]],
                "prev_logprobs": [[0, 0, -1.0, -2.0, 0]],
            }
            for row, s in enumerate(batch)
        )
        write_lines(folder / f"train_data_step{step + 1}.jsonl", rows)
    write_lines(folder / "val_data_step0.jsonl", [{"idx": 0, "content": [["q"]], "rewards": [1]}])


def atropos(folder, samples):
    earlier = "system", "Play.", "environment", "start", "agent", "an earlier move"
    rows = (
        {
            "tokens": [[1, 2, 3]] * len(group),
            "masks": [[-100, 2, 3]] * len(group),
            "scores": [s.total for s in group],
            "messages": [
                chat(*earlier, "environment", s.prompt, "agent", s.text, "environment", TOOL)
                for s in group
            ],
            "overrides": None,
        }
        for _, group in by("group", samples)
    )
    write_lines(folder / "groups.jsonl", rows)


def episode(s, work="train", **changes):
    example = chat("user", "an example", "assistant", "its answer", "user", s.prompt)
    own = {"sampled": True, "mask": [False, True, True], "advantages": [s.advantage] * 2}
    task = {"type": "Task", "key": s.prompt, "data": {"prompt": s.prompt, "level": "easy"}}
    trace = {
        "task": task,
        "agent": {"name": "agent", "trainable": True},
        "nodes": [
            *({"message": message, "sampled": False} for message in example),
            {"message": {"role": "assistant", "content": s.text}} | own,
            {"message": {"role": "tool", "content": TOOL}, "sampled": False},
        ],
        "rewards": {
            "correct": {"score": s.correct, "weight": 1.0},
            "judge": {"score": s.judge, "weight": 0.5},
        },
        "metrics": {"turns": 1.0},
        "is_truncated": False,
    }
    return {
        "env": {"id": "maths"},
        "task": task,
        "group": {"id": f"g{s.group}"},
        "run": {"type": "train", "id": "r", "work": {"type": work, "step": s.step}},
        "traces": [trace | changes],
    }


def prime(folder, samples):
    for step, batch in by("step", samples):
        for part in ("train/all", "train/effective", "eval/all"):
            rows = map(episode, batch if part == "train/all" else batch[:4])
            write_lines(folder / "rollouts" / f"step_{step}" / part / "traces.jsonl", rows)


def traces(folder, samples):
    write_lines(folder / "traces.jsonl", map(episode, samples))
