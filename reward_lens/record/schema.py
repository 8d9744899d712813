"""The names and column types of a record. docs/format.md gives their meaning."""

import pyarrow as pa

FORMAT = "reward-lens"
VERSION = 2
READABLE = (1, 2)
MANIFEST = "record.json"
LEDGER = "ledger.jsonl"
TORN = "torn"
ANCHOR = "audit_head.json"

REWARD = "reward/"
WEIGHT = "weight/"
FEATURE = "feature/"
DATA = "data/"
EVALUATION = "eval/"
KL_PENALTY = "kl_penalty"  # the reward that stands for a KL term which a trainer takes off the rest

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

SAMPLER_COLUMNS = ("sampler_log_probabilities", "trainer_log_probabilities", "sampler_weights")

UPDATES = pa.schema(
    {
        "step": pa.int64(),
        "optimizer": pa.string(),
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
        **dict.fromkeys(SAMPLER_COLUMNS, _FLOATS),
    }
)

METRICS = pa.schema(
    {"step": pa.int64(), "name": pa.string(), "value": pa.float64(), "is_score": pa.bool_()}
)

# Each holds, for the rollouts of a fresh batch, their scores times one part of the update.
DIRECTIONS = (
    "update",
    "stale",
    "clip",
    "kl",
    "entropy",
    "router",
    "value",
    "momentum",
    "pass_noise",
)

PROBES = pa.schema(
    {
        "start": pa.int64(),
        "step": pa.int64(),
        "first_row": pa.int64(),
        "distance": pa.float64(),
        "uncovered_share": pa.float64(),
        "sketched_share": pa.float64(),
        "chance": _FLOATS,
        "is_scored": pa.list_(pa.bool_()),
        "log_ratio": _FLOATS,
        "delta": _FLOATS,
        "first_column": pa.int64(),
        "columns": pa.int64(),
        "kernel": _FLOATS,
        **{f"along_{name}": _FLOATS for name in DIRECTIONS},
    }
)

TRANSITIONS = pa.schema(
    {
        "step": pa.int64(),
        "batch": pa.int64(),
        "env": pa.int64(),
        "resets": pa.int64(),
        "seed": pa.string(),
        "generator": pa.string(),
        "observation": _FLOATS,
        "observation_digest": pa.string(),
        "action": pa.int64(),  # or a list, where the actions are arrays
        "reward": pa.float32(),
        "terminated": pa.bool_(),
        "truncated": pa.bool_(),
        "next_observation": _FLOATS,
        "next_observation_digest": pa.string(),
        "advantage": pa.float32(),
    }
)

DECISIONS = pa.schema(
    {"step": pa.int64(), "input": _FLOATS, "action": _FLOATS, "log_probability": pa.float32()}
)

SCHEMAS = {
    "rollouts": ROLLOUTS,
    "transitions": TRANSITIONS,
    "decisions": DECISIONS,
    "updates": UPDATES,
    "probes": PROBES,
    "metrics": METRICS,
}
