"""RLOO, and what must also hold on the oldest TRL that is supported."""

import numpy as np
import pytest
from trl import GRPOTrainer, RLOOTrainer

from reward_lens import AuditCallback, InputError, measure
from reward_lens.measure import Analysis
from reward_lens.probe import weights
from rigs import oracle


def patchy(completion_ids, **_):
    return [None if ids[0] == 3 else float(len(ids)) for ids in completion_ids]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (GRPOTrainer, {"beta": 0.1, "bf16": True}),
        (GRPOTrainer, {"num_iterations": 2, "epsilon": 1e-3, "gradient_accumulation_steps": 2}),
        (RLOOTrainer, {"beta": 0.05, "num_iterations": 2, "epsilon": 1e-3}),
        (
            RLOOTrainer,
            {"beta": 0.0, "normalize_advantages": True, "gradient_accumulation_steps": 2},
        ),
    ],
    ids=str,
)
def test_the_run_is_unchanged_its_advantage_splits_and_its_books_close(tmp_path, kind, settings):
    audit, history, digests = AuditCallback(probe_every=1), oracle.History(), []
    settings = settings | {
        "rewards": [oracle.likes_a, patchy],
        "max_steps": 40,
        "learning_rate": 1e-4,
    }
    for name, callbacks in (("plain", []), ("audited", [audit, history])):
        trainer = oracle.trainer(tmp_path / name, callbacks, kind=kind, **settings)
        trainer.train()
        digests.append(weights.digest(trainer.model.state_dict()))
    assert digests[0] == digests[1] and not audit.record.notes
    run = Analysis(audit.record).run
    penalty = ["kl_penalty"] * (kind is RLOOTrainer and settings["beta"] > 0)
    assert list(run.parts) == ["likes_a", "patchy", *penalty]
    assert np.abs(sum(run.parts.values()) - run.advantage).max() < 1e-5
    result = measure.reconcile(audit.record, oracle.FEATURES)
    assert result.verdict == "closed" and not any(t.absent for t in result["a"].terms.values())
    assert (result["a"].terms["u_clip"].u > 0) == ("epsilon" in settings)
    moved, stop = result.movement["a"].total, result.movement.stop
    exact = oracle.Exact().changes([history.weights[0], history.weights[stop]])["a"][0]
    assert abs(moved.value - exact) < 3 * moved.stderr < exact


@pytest.mark.parametrize("kind", [GRPOTrainer, RLOOTrainer])
def test_a_short_run_is_unchanged_and_closes(tmp_path, kind):
    """Small enough for the oldest TRL, whose kernel Triton's interpreter runs a token at a time."""
    settings = {"kind": kind, "beta": 0.1, "per_device_train_batch_size": 8, "max_steps": 5}
    found = oracle.unchanged(tmp_path, settings.copy)
    assert found == {"identical": True, "faults": [], "verdict": "closed"}


def test_what_if_refuses_a_run_whose_advantages_it_cannot_reproduce(train):
    with pytest.raises(InputError, match="do not reproduce"):
        measure.what_if(train(kind=RLOOTrainer, beta=0.0, reward_clip_range=(0, 1)))
