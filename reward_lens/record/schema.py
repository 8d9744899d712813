"""The names and column types of a record. docs/format.md gives their meaning."""

import pyarrow as pa

FORMAT = "reward-lens"
VERSION = 1
MANIFEST = "record.json"
LEDGER = "ledger.jsonl"
ANCHOR = "audit_head.json"

REWARD = "reward/"
WEIGHT = "weight/"
FEATURE = "feature/"
DATA = "data/"

_FLOATS = pa.list_(pa.float32())

ROLLOUTS = pa.schema(
    {
        "id": pa.int64(),
        "step": pa.int64(),
        "batch": pa.int64(),
        "group": pa.int64(),
        "prompt": pa.string(),
        "prompt_messages": pa.string(),
        "prompt_token_ids": pa.list_(pa.int32()),
        "text": pa.string(),
        "messages": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "model_mask": pa.list_(pa.bool_()),
        "tokens": pa.int64(),
        "truncated": pa.bool_(),
        "masked": pa.bool_(),
        "data": pa.string(),
        "advantage": pa.float64(),
    }
)

UPDATES = pa.schema(
    {
        "step": pa.int64(),
        "gradient_digest": pa.string(),
        "weights_before": pa.string(),
        "weights_after": pa.string(),
        "learning_rate": pa.float64(),
        "grad_norm": pa.float64(),
        "clipped_grad_norm": pa.float64(),
        "update_norm": pa.float64(),
        "changed_share": pa.float64(),
        "clip_fraction": pa.float64(),
        "kl_coef": pa.float64(),
        "entropy_coef": pa.float64(),
        "staleness": pa.int64(),
        "skipped": pa.bool_(),
        "rollout_ids": pa.list_(pa.int64()),
        "loss_weights": _FLOATS,
    }
)

# Each holds, for the rollouts of a fresh batch, their scores times one part of the update.
DIRECTIONS = ("update", "stale", "clip", "kl", "entropy", "momentum", "pass_noise")

PROBES = pa.schema(
    {
        "start": pa.int64(),
        "step": pa.int64(),
        "first_row": pa.int64(),
        "distance": pa.float64(),
        "uncovered_share": pa.float64(),
        "delta": _FLOATS,
        "delta_at_start": _FLOATS,
        "first_column": pa.int64(),
        "columns": pa.int64(),
        "kernel": _FLOATS,
        **{f"along_{name}": _FLOATS for name in DIRECTIONS},
    }
)

SCHEMAS = {"rollouts": ROLLOUTS, "updates": UPDATES, "probes": PROBES}
