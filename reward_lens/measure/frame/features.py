"""The default features, and the matrix of every feature's value on every rollout."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from reward_lens.progress import progress
from reward_lens.record.rollout import Feature, Rollout, View, each_row, evaluate
from reward_lens.record.schema import FEATURE, REWARD


def numbers(column: pa.ChunkedArray) -> np.ndarray:
    """A column as floats, with NaN for null."""
    return column.cast(pa.float64()).to_numpy()


def feature_values(rows: pa.Table, features: Mapping[str, Feature]) -> dict[str, np.ndarray]:
    """The user's features, those stored during the run, then the defaults. NaN is missing."""
    values = given_features(rows, features, Rollout)
    rewards = {name: numbers(rows[name]) for name in rows.column_names if name.startswith(REWARD)}
    for name, column in (_of_text(rows) | _of_tokens(rows) | rewards).items():
        values.setdefault(name, np.where(np.isfinite(column), column, np.nan))
    return values


def given_features(
    rows: pa.Table, features: Mapping[str, Feature], view: View
) -> dict[str, np.ndarray]:
    values = apply(rows, features, view)
    for name in rows.column_names:
        if name.startswith(FEATURE):
            values.setdefault(name.removeprefix(FEATURE), numbers(rows[name]))
    return values


def apply(
    rows: pa.Table, features: Mapping[str, Feature], view: View = Rollout
) -> dict[str, np.ndarray]:
    if not features:
        return {}
    rollouts = progress(each_row(rows, view), "Applying features", rows.num_rows)
    values = (evaluate(name, f, rollout) for rollout in rollouts for name, f in features.items())
    matrix = np.fromiter(values, np.float64).reshape(-1, len(features))
    return dict(zip(features, matrix.T, strict=True))


def _of_text(rows: pa.Table) -> dict[str, np.ndarray]:
    texts = (text for batch in rows.select(["text"]).to_batches(4096) for text in batch[0].tolist())
    counts = map(_counts, progress(texts, "Counting words", rows.num_rows))
    chars, words, letters, distinct = np.fromiter(counts, (np.float64, 4), rows.num_rows).T
    with np.errstate(invalid="ignore"):  # an empty completion has no mean word length
        return {
            "response_chars": chars,
            "response_words": words,
            "mean_word_length": letters / words,
            "repetition": (words - distinct) / np.maximum(words, 1),
        }


def _counts(text: str) -> tuple[int, int, int, int]:
    words = text.split()
    return len(text), len(words), len("".join(words)), len(set(words))


def _of_tokens(rows: pa.Table) -> dict[str, np.ndarray]:
    columns = {"response_tokens": rows["tokens"], "truncated": rows["truncated"]}
    return {name: numbers(c) for name, c in columns.items() if c.null_count < len(c)}
