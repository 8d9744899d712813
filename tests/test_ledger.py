import json
import random
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from reward_lens import InputError, VerificationError, measure, open_record
from reward_lens.record import Writer, writer
from reward_lens.record.digest import row_digests
from tests.acceptance import FIXTURES

SOURCE = FIXTURES / "reference-12"
TABLES = st.sampled_from(["rollouts", "updates", "probes"])


@pytest.fixture(scope="module")
def fresh_copy(tmp_path_factory):
    return lambda: shutil.copytree(SOURCE, tmp_path_factory.mktemp("copy") / "audit")


def edited(value, kind):
    if value is None:
        return [] if pa.types.is_list(kind) else pa.scalar(0).cast(kind).as_py()
    if isinstance(value, list):
        return [*value[:-1], edited(value[-1], kind.value_type)]
    if isinstance(value, bool):
        return not value
    return value + (" " if isinstance(value, str) else 1)


@given(TABLES, st.sampled_from(["edit", "null", "delete", "swap", "repeat"]), st.data())
def test_any_change_to_stored_rows_fails_and_names_the_step(fresh_copy, name, change, data):
    path = fresh_copy()
    file = path / name / "000000.parquet"
    table = pq.read_table(file)
    rows = table.to_pylist()
    at = data.draw(st.integers(0, len(rows) - 2))
    step, column = rows[at]["step"], data.draw(st.sampled_from(list(table.schema)))
    if change == "edit":
        rows[at][column.name] = edited(rows[at][column.name], column.type)
    elif change == "null":
        assume(rows[at][column.name] is not None)
        rows[at][column.name] = None
    elif change == "delete":
        del rows[at]
    elif change == "repeat":
        rows.insert(at, rows[at - 1])
    else:
        other = data.draw(st.integers(at + 1, len(rows) - 1))
        rows[at], rows[other] = rows[other], rows[at]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), file)

    result = open_record(path).verify()
    assert not result.ok and f"{name} of step {step} " in result.problems[0]
    with pytest.raises(VerificationError, match=f"step {step} "):
        measure.reconcile(path)


@given(st.data())
def test_a_cut_off_tail_fails_against_the_head(fresh_copy, data):
    path, head = fresh_copy(), open_record(SOURCE).head
    ledger = (path / "ledger.jsonl").read_bytes()
    (path / "ledger.jsonl").write_bytes(ledger[: data.draw(st.integers(0, len(ledger) - 1))])
    # A careful forger trims the tables too, which the chain alone cannot expose.
    Writer(path, resume=True).close()
    assert open_record(path).verify().ok
    assert "cut off" in open_record(path).verify(head=head).problems[0]


@given(st.data())
def test_any_changed_byte_of_the_ledger_fails(fresh_copy, data):
    path = fresh_copy()
    ledger = bytearray((path / "ledger.jsonl").read_bytes())
    ledger[data.draw(st.integers(0, len(ledger) - 2))] ^= data.draw(st.integers(1, 255))
    (path / "ledger.jsonl").write_bytes(ledger)
    assert "chain breaks" in open_record(path).verify().problems[0]


@given(TABLES, st.data())
def test_a_damaged_file_either_fails_or_reads_the_same(fresh_copy, name, data):
    path = fresh_copy()
    file = path / name / "000000.parquet"
    content = bytearray(file.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    file.write_bytes(content)
    record = open_record(path)
    assert not record.verify().ok or record.table(name).equals(open_record(SOURCE).table(name))


def test_a_missing_table_and_appended_rows_fail(fresh_copy):
    path = fresh_copy()
    shutil.copy(path / "rollouts/000000.parquet", path / "rollouts/000001.parquet")
    assert "past the ledger's end" in open_record(path).verify().problems[0]
    shutil.rmtree(path / "updates")
    assert "updates from step 1 on are missing" in open_record(path).verify().problems[0]


CELLS = st.fixed_dictionaries(
    {
        "text": st.none() | st.text(max_size=4),
        "ids": st.none() | st.lists(st.integers(-1, 3), max_size=3),
        "flag": st.none() | st.booleans(),
    }
)
SCHEMA = pa.schema({"text": pa.string(), "ids": pa.list_(pa.int32()), "flag": pa.bool_()})


@given(st.lists(CELLS, min_size=1, max_size=3), st.lists(CELLS, min_size=1, max_size=3))
def test_a_digest_depends_on_the_values_alone(first, second):
    def digests(rows, bounds):
        return list(row_digests(pa.RecordBatch.from_pylist(rows, SCHEMA), bounds))

    alone = digests(first, [0, len(first)]) + digests(second, [0, len(second)])
    assert digests(first + second, [0, len(first), len(first + second)]) == alone
    assert (alone[0] == alone[1]) == (first == second)


def test_parts_roll_over_and_a_reader_sees_whole_steps_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 5000)
    rollouts, log = open_record(SOURCE).table("rollouts"), Writer(tmp_path / "audit")
    with pytest.raises(InputError, match="in use"):
        Writer(tmp_path / "audit", resume=True)
    for step in range(12):
        early = open_record(log.path)
        log.append("rollouts", step, rollouts.slice(8 * step, 8).to_batches()[0])
        assert early.table("rollouts").num_rows == 8 * step
    log.close()
    assert len(list(log.path.glob("rollouts/*.parquet"))) > 2
    assert open_record(log.path).table("rollouts").equals(rollouts)


KILLED = """
import os, signal, sys, time
from pathlib import Path
from transformers import TrainerCallback
from reward_lens import AuditCallback
from reward_lens.record import writer
from rigs import oracle

class Finished(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        os.write(self.file, b".")

writer.PART_BYTES = 20_000  # so that some kills land while a part is being sealed
for number, delay in enumerate(sys.argv[2:]):
    folder = Path(sys.argv[1]) / str(number)
    folder.mkdir()
    Finished.file = os.open(folder / "finished", os.O_CREAT | os.O_WRONLY)
    if not (child := os.fork()):
        oracle.trainer(folder, [AuditCallback(probe_every=1), Finished()], max_steps=9999).train()
    while not (folder / "finished").stat().st_size:
        time.sleep(0.001)
    time.sleep(float(delay))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
"""


def test_kill_9_loses_no_finished_step(tmp_path):
    rng = random.Random(0)
    delays = [str(rng.uniform(0, 0.3)) for _ in range(15)]
    subprocess.run([sys.executable, "-c", KILLED, tmp_path, *delays], check=True, timeout=300)
    for folder in tmp_path.iterdir():
        record, finished = open_record(folder), (folder / "finished").stat().st_size
        assert record.verify().ok
        assert finished <= record.updates.num_rows <= finished + 1
        assert record.rollouts.num_rows >= 32 * record.updates.num_rows


@given(st.data())
def test_a_write_torn_at_any_byte_opens_and_resumes(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("torn") / "audit"
    batches = open_record(SOURCE).table("rollouts").to_batches(8)
    log = Writer(path)
    log.append("rollouts", 0, batches[0])
    files = [path / "rollouts/000000.arrows", path / "ledger.jsonl"]
    before = [file.read_bytes() for file in files]
    log.append("rollouts", 1, batches[1])
    after = [file.read_bytes() for file in files]
    torn = shutil.copytree(path, path.with_name("torn"))
    log.close()
    which = data.draw(st.integers(0, 1))
    cut = after[which][: data.draw(st.integers(len(before[which]), len(after[which]) - 1))]
    for file, content in zip(
        files, [cut, before[1]] if which == 0 else [after[0], cut], strict=True
    ):
        (torn / file.relative_to(path)).write_bytes(content)

    assert open_record(torn).table("rollouts").num_rows == 8
    resumed = Writer(torn, resume=True)
    resumed.append("rollouts", 1, batches[1])
    resumed.close()
    assert open_record(torn).verify(head=log.head).ok


def test_a_path_that_is_no_record_names_the_one_beside_it(fresh_copy):
    path = fresh_copy()
    path = path.rename(path.with_name("_audit"))
    assert open_record(path.parent).path == path
    with pytest.raises(InputError, match=r"not a record.*Did you mean .*/_audit"):
        open_record(path.with_name("audit"))
    with pytest.raises(InputError, match="does not exist"):
        open_record(path / "nothing")


def test_an_unknown_format_version_says_to_upgrade(fresh_copy):
    path = fresh_copy()
    (path / "record.json").write_text(json.dumps({"format": "reward-lens", "version": 99}))
    with pytest.raises(InputError, match=r"version 99.*Upgrade"):
        open_record(path)
