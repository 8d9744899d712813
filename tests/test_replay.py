"""Replay, and the wrapper for hand-written loops."""

import sys

import gymnasium
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_lens import AuditCallback, AuditWrapper, InputError, measure, open_record, replay
from reward_lens.record import Writer
from rigs.control import small

ENVS = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "FrozenLake-v1"]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    audits = {name: AuditCallback(tmp_path_factory.mktemp("audit")) for name in ENVS}
    for name, audit in audits.items():
        small(env=name).learn(1280, audit)
    return {name: audit.record for name, audit in audits.items()}


def forged(record, path, rows=None, **config):
    """A record with these rows and a chain that matches them."""
    writer = Writer(path)
    writer.note("start", 0, config=record.config | config)
    (batch,) = (rows or record.table("transitions")).combine_chunks().to_batches()
    writer.append("transitions", 0, batch)
    writer.close()
    return open_record(path)


@pytest.mark.parametrize("name", ENVS)
def test_replay_is_exact(records, name, cli):
    assert replay(records[name]).ok
    assert cli("replay", records[name].path, "--json")[0] == 0


@settings(max_examples=40)
@given(
    name=st.sampled_from(ENVS),
    row=st.integers(0, 1279),
    field=st.sampled_from(["observation", "next_observation", "reward", "terminated", "truncated"]),
)
def test_one_altered_value_is_caught_although_the_chain_matches(
    records, tmp_path_factory, name, row, field
):
    rows = records[name].table("transitions")
    values = rows[field].to_pylist()
    row = next(i for i in range(row, len(values)) if values[i] is not None)
    if isinstance(values[row], bool):
        values[row] = not values[row]
    else:
        nudged = np.array(values[row], np.float32)
        nudged.flat[-1] = np.nextafter(nudged.flat[-1], np.float32(np.inf))
        values[row] = nudged.tolist()
    place = rows.schema.get_field_index(field)
    rows = rows.set_column(place, field, pa.array(values, rows[field].type))
    record = forged(records[name], tmp_path_factory.mktemp("forged"), rows)
    assert record.verify().ok
    mismatch = replay(record).mismatch
    # A state is stored once, so it is also the step before's result.
    found = (mismatch.row, mismatch.field)
    assert found == (row, field) or (field, found) == ("observation", (row - 1, "next_observation"))


@pytest.mark.parametrize(("action", "field"), [(None, "next_observation"), (7, "action")])
def test_an_altered_action_is_caught(records, tmp_path, action, field):
    rows = records["CartPole-v1"].table("transitions")
    actions = rows["action"].to_pylist()
    actions[3] = action or 1 - actions[3]
    rows = rows.set_column(rows.schema.get_field_index("action"), "action", pa.array(actions))
    mismatch = replay(forged(records["CartPole-v1"], tmp_path, rows)).mismatch
    assert (mismatch.row, mismatch.field) == (3, field)


def test_a_record_cannot_make_replay_import_a_module(records, tmp_path, monkeypatch, cli):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    identity = {"id": "planted:CartPole-v1", "wrappers": []}
    record = forged(records["CartPole-v1"], tmp_path / "record", env=identity)
    with pytest.raises(InputError, match="not registered"):
        replay(record)
    assert "planted" not in sys.modules
    maker = tmp_path / "maker.py"
    maker.write_text("import gymnasium\ndef make_env(): return gymnasium.make('CartPole-v1')")
    assert cli("replay", record.path, "--env", maker)[0] == 0
    status, _, error = cli("replay", record.path, "--env", "Acrobot-v1")
    assert status == 2 and "observation_space" in error


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1"])
def test_a_hand_written_loop_is_recorded(tmp_path, name):
    torch.manual_seed(0)
    policy = torch.nn.Linear(1, 2)
    optimizer = torch.optim.SGD(policy.parameters(), 0.05)
    with AuditWrapper(gymnasium.make(name), tmp_path / "audit") as env:
        env.watch(optimizer, policy)
        for episode in range(40):
            env.reset(seed=episode if episode % 3 == 1 else None)
            choice = torch.distributions.Categorical(logits=policy(torch.ones(1)))
            actions = choice.sample((8,))
            for action in actions.tolist():
                if any(env.step(action)[2:4]):
                    env.reset()
            advantages = 2.0 * actions - 1
            env.add_advantages(advantages)
            optimizer.zero_grad()
            (-advantages @ choice.log_prob(actions)).backward()
            unclipped = torch.nn.utils.get_total_norm([p.grad for p in policy.parameters()])
            torch.nn.utils.clip_grad_value_(policy.parameters(), 0.01)
            optimizer.step()
        with pytest.raises(InputError, match="before optimizer"):
            env.add_advantages([1.0])
    record = env.record
    assert record.has_ended and replay(record, checkpoint=policy).checkpoint.step == 40
    assert replay(record).ok and not replay(record, checkpoint=torch.nn.Linear(1, 2)).ok
    assert record.updates["grad_norm"][-1].as_py() == pytest.approx(unclipped.item())
    assert measure.selection(record, {"first": lambda r: r.observation[0]})["action=1"].mean.low > 0
