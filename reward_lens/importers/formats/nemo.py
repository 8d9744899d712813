"""NeMo-RL's `train_data_step<N>.jsonl`: a rollout on each line, its fields in lists of one."""

from collections.abc import Iterator, Sequence
from itertools import compress, groupby, takewhile
from pathlib import Path

import numpy as np

from reward_lens.errors import InputError
from reward_lens.importers import cells
from reward_lens.importers.chats import MODEL
from reward_lens.importers.imported import Format, Imported
from reward_lens.importers.reshape import drop_per_token, spread
from reward_lens.importers.table import Row, Table
from reward_lens.importers.turns import opens_anothers_turn, untemplated
from reward_lens.wording.notes import coded


def _read_turns(row: Row) -> Iterator[Row]:
    """The strings have no roles. After the prompt's, the model and the environment take turns."""
    content, mask = row.cells.pop("content", None), row.cells.get("token_loss_mask")
    if not (isinstance(content, list) and content and all(isinstance(c, str) for c in content)):
        raise InputError(f"{row.place}: 'content' must be a list of the turns' texts.")
    first = 1 + len(list(takewhile(opens_anothers_turn, content[1:])))
    turns = content[first:]
    row.cells["prompt"] = "".join(content[:first])
    row.cells["completion"] = [
        {"role": "environment" if place % 2 else MODEL, "content": untemplated(text)}
        for place, text in enumerate(turns)
    ]
    if isinstance(mask, list):
        mask = (cells.listed_numbers(row, "token_loss_mask") > 0).tolist()
        trained = sum(is_trained for is_trained, _ in groupby(mask))
        if trained and all(turns[:-1]) and trained != len(list(filter(None, turns[::2]))):
            raise InputError(
                f"{row.place}: 'token_loss_mask' shows {trained} turn(s) of the model, which "
                f"does not fit the {len(content)} texts in 'content'. Name the texts by their "
                "places, as in --column prompt=content.0.1 --column text=content.0.2 "
                "--column total=rewards.0."
            )
        row.cells["tokens"] = sum(mask)
    if isinstance(row.cells.get("advantages"), list):
        each = cells.listed_numbers(row, "advantages")
        own = list(compress(each, mask)) if isinstance(mask, list) else each
        row.cells["advantages"] = float(np.mean(own)) if len(own) else None
    yield row


def _understand(rows: Table, files: Sequence[Path]) -> Imported:
    source = Imported(
        rows=rows,
        text="completion",
        prompt="prompt",
        groups=cells.labels(rows, "prompt"),
        used=["idx", "tokens", "advantages"],
        inferred=[coded("grouped_by", column="prompt")],
    )
    if "tokens" in rows.columns:
        source.lengths["tokens"] = cells.whole_numbers(rows, "tokens")
    if "advantages" in rows.columns:
        source.advantage, source.scaling = cells.numbers(rows, "advantages"), None
    if "step" in rows.columns:
        source.with_logged_steps()
    return source.with_total("rewards", {})


NEMO = Format(
    "nemo-rl",
    ("idx", "content", "rewards"),
    [spread("content", "rewards"), _read_turns, drop_per_token("token_ids")],
    _understand,
    takes_step_from_path=True,
)
