"""What release 0.1.0 stored opens whole."""

import hashlib
import json

import pytest

from reward_lens import measure, open_record
from reward_lens.rules import FusedPolicy
from tests.acceptance import FIXTURES

RELEASE = FIXTURES / "release-0.1.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.mark.parametrize(("name", "expected"), EXPECTED["records"].items(), ids=EXPECTED["records"])
def test_a_record_gives_the_rows_and_results_that_the_release_read(name, expected):
    record = open_record(RELEASE / name)
    assert record.verify(expected["head"]).ok and record.head == expected["head"]
    for table, digest in expected["tables"].items():
        rows = repr(record.table(table).to_pylist())
        assert hashlib.sha256(rows.encode()).hexdigest()[:16] == digest
    if "verdict" not in expected:
        return
    result = measure.reconcile(record)
    spans = {name: sum(s.change.value for s in f.spans) for name, f in result.movement.items()}
    assert result.to_dict()["verdict"] == expected["verdict"]
    assert spans == pytest.approx(expected["spans"])


def test_its_checkpoint_verifies_and_its_credentials_are_not_shown():
    record = open_record(RELEASE / "grpo")
    assert record.verify(checkpoint=RELEASE / "grpo" / "checkpoint-8").ok
    for secret in ("Tr0ub4dor3x", "q7Zp2LmX9vRt4KwN"):
        assert secret in str(record.table("rollouts").to_pylist())
        assert secret not in str(record.rollouts.to_pylist())


def test_a_saved_policy_acts_as_it_did_and_finds_its_evidence():
    policy, expected = FusedPolicy.load(RELEASE / "policy.json"), EXPECTED["policy"]
    assert [policy(state) for state in expected["states"]] == expected["actions"]
    assert len(policy.rules) == expected["rules"] and policy.evidence.verify().ok
    cited = {entry for rule in policy.rules for entry in rule.entries}
    assert cited and cited <= {entry.hash for entry in policy.evidence.entries}
