"""A record that follows a run's files ends as an import of them would."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random
from unittest import mock

import pytest

from reward_lens import InputError, import_run, measure, open_record
from reward_lens.importers import follow
from reward_lens.importers.alarms import Alarms
from reward_lens.importers.places import find_files
from reward_lens.record import Writer
from rigs import logs
from tests.test_any_table import write_csv

RUN = logs.run(steps=4)


@pytest.fixture
def watching(tmp_path, monkeypatch):
    """Opens a follower that gives no warnings, and takes a step of the usual size at once."""
    monkeypatch.setattr(follow, "SETTLED", 0)
    monkeypatch.setattr(Alarms, "new_in", lambda *_: {})
    return lambda: follow.following(tmp_path / "run", tmp_path / "watched", print)


def assert_as_imported(folder, watched=None):
    ours = open_record(watched or folder / "watched")
    theirs = import_run(folder / "run", folder / "imported")
    numbering = ["id", "batch", "group"]  # which goes on past an abandoned branch
    assert ours.verify().ok and ours.has_ended
    assert ours.rollouts.drop_columns(numbering) == theirs.rollouts.drop_columns(numbering)
    assert [note for note in ours.notes if "were read again" not in note] == theirs.notes
    assert measure.selection(ours).shares == measure.selection(theirs).shares
    return ours, theirs


def test_the_command_follows_another_process_through_a_kill_and_warns_once(tmp_path):
    def start(*arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", *map(str, arguments)]
        process = stack.enter_context(
            subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes)
        )
        stack.callback(process.kill)
        return process

    def train(steps):
        print("\n" * steps, end="", file=trainer.stdin, flush=True)
        return [trainer.stdout.readline() for _ in range(steps)]

    def wait_for(kind, step):
        ledger, deadline = run / "_watch" / "ledger.jsonl", time.monotonic() + 200
        while not ledger.exists() or all(c["step"] < step for c in open_record(run).events(kind)):
            assert watcher.poll() is None and time.monotonic() < deadline
            time.sleep(0.25)

    run, paid_from = tmp_path / "run", 3
    logs.verl(tmp_path / "whole", logs.run(steps=7, groups=16, paid_from=paid_from, bonus=2))
    with ExitStack() as stack:
        trainer = start("rigs.trickle", tmp_path / "whole", run)
        watcher = start("reward_lens", "watch", run, "--json")
        train(2)
        wait_for("followed", 1)
        train(4)
        wait_for("warned", paid_from)
        watcher.kill()
        (warning,) = map(json.loads, watcher.stdout)
        assert logs.HACK in warning["headline"] and paid_from <= warning["step"] < paid_from + 3
        watcher = start("reward_lens", "watch", run, "--json")
        train(1)
        wait_for("followed", 6)
        watcher.send_signal(signal.SIGINT)
        (ending,) = map(json.loads, watcher.stdout)
        assert watcher.wait() == 0 and ending["head"] == open_record(run).head
    ours, theirs = assert_as_imported(tmp_path, run)
    assert ours.rollouts == theirs.rollouts
    assert measure.selection(ours).to_dict() == measure.selection(theirs).to_dict()


def table(folder, samples):
    folder.mkdir()
    rows = [{"step": s.step, "prompt": s.prompt, "text": s.text, "score": s.total} for s in samples]
    write_csv(folder / "log.csv", rows)


WRITERS = [logs.verl, logs.trl, logs.swift, logs.nemo, logs.prime, logs.traces, logs.wandb, table]


@pytest.mark.parametrize("write", WRITERS)
def test_random_cuts_and_restarts_end_as_an_import(tmp_path, watching, write):
    folder, random = tmp_path, Random(write.__name__)
    write(folder / "whole", RUN)
    with ExitStack() as stack:
        follower = None
        for file in find_files(folder / "whole"):
            copy, content = folder / "run" / file.relative_to(folder / "whole"), file.read_bytes()
            copy.parent.mkdir(parents=True, exist_ok=True)
            for size in sorted([*random.sample(range(len(content)), 2), len(content)]):
                if not follower or random.random() < 0.2:
                    stack.close()
                    follower = stack.enter_context(watching())
                copy.write_bytes(content[:size])
                follower.poll()
        follower.finish()
    assert_as_imported(folder)


def test_a_step_that_was_cut_off_in_the_record_is_written_again(tmp_path, watching):
    def dies(writer, kind, step, **facts):
        if (kind, step) == ("followed", 2):
            raise KeyboardInterrupt
        note(writer, kind, step, **facts)

    logs.verl(tmp_path / "run", RUN)
    note = Writer.note
    with pytest.raises(KeyboardInterrupt), mock.patch.object(Writer, "note", dies), watching() as f:
        f.poll()
    with watching() as follower:
        follower.finish()
    assert_as_imported(tmp_path)


def test_a_reward_that_shows_itself_late_is_split_out_from_the_start(tmp_path, watching):
    run = [s._replace(judge=0.0) if s.step < 2 else s for s in RUN]
    with watching() as follower:
        for _, batch in logs.by("step", run):
            logs.verl(tmp_path / "run", batch)
            follower.poll()
        follower.finish()
    ours, theirs = assert_as_imported(tmp_path)
    assert set(measure.selection(ours).shares) == {"correct", "judge"}
    for analyse in (measure.selection, measure.movement):
        assert analyse(ours).to_dict() | {"notes": 0} == analyse(theirs).to_dict() | {"notes": 0}


def test_steps_that_a_resumed_trainer_writes_again_replace_the_old(tmp_path, watching):
    with watching() as follower:
        logs.verl(tmp_path / "run", RUN)
        follower.poll()
        for _, batch in logs.by("step", logs.run(seed=1, steps=5))[2:]:
            logs.verl(tmp_path / "run", batch)
            follower.poll()
        follower.finish()
    assert assert_as_imported(tmp_path)[0].rollouts.num_rows == 60


def test_a_step_that_proves_to_be_an_evaluation_leaves_the_record(tmp_path, watching):
    with watching() as follower:
        logs.trl(tmp_path / "run", RUN)
        follower.poll()
        history = [{"step": step, "eval_loss": 0} for step in (1, 4)]
        logs.write_lines(tmp_path / "run/trainer_state.json", [{"log_history": history}])
        follower.finish()
    assert set(assert_as_imported(tmp_path)[0].rollouts["step"].to_pylist()) == {1, 2}


def test_steps_stay_when_the_trainer_deletes_their_files(tmp_path, watching):
    for step, batch in logs.by("step", RUN):
        logs.prime(tmp_path / "run", batch)
        if step > 1:  # it keeps the first, as it might every hundredth
            shutil.rmtree(tmp_path / f"run/rollouts/step_{step - 1}")
        with watching() as follower:
            follower.finish()
    logs.prime(tmp_path / "run", RUN)
    assert_as_imported(tmp_path)


def test_a_file_that_stays_cut_short_is_left_out_and_named(tmp_path, watching, monkeypatch):
    logs.verl(tmp_path / "run", RUN)
    for file in (tmp_path / "run/2.jsonl", tmp_path / "run/4.jsonl"):
        file.write_bytes(file.read_bytes()[:-400])
    with watching() as follower:
        follower.poll()
        assert not follower.steps
        monkeypatch.setattr(follow, "PATIENCE", 0)
        follower.poll()
        assert list(follower.steps) == [0, 2]
        follower.finish()
    assert sum("stops short" in note for note in open_record(tmp_path / "watched").notes) == 2


def test_a_validation_file_that_comes_first_is_not_followed(tmp_path, watching):
    logs.nemo(tmp_path / "run", [])
    with watching() as follower:
        follower.poll()
        logs.nemo(tmp_path / "run", RUN)
        follower.finish()
    assert_as_imported(tmp_path)


def test_another_runs_record_is_left_alone(tmp_path, watching):
    logs.verl(tmp_path / "run", RUN)
    with watching() as follower:
        follower.finish()
    head = open_record(tmp_path / "watched").head
    with watching() as follower:
        follower.finish()
    logs.verl(tmp_path / "run", logs.run(seed=1, steps=4))
    with pytest.raises(InputError, match="shares no step"), watching() as follower:
        follower.poll()
    assert open_record(tmp_path / "watched").head == head


def test_the_command_says_what_it_cannot_follow(cli, tmp_path):
    logs.atropos(tmp_path / "run", RUN)
    assert "no steps to follow" in cli("watch", tmp_path / "run")[2]
    import_run(tmp_path / "run", tmp_path / "imported")
    assert "watch did not write" in cli("watch", tmp_path / "run", tmp_path / "imported")[2]
    assert "No whole step appeared" in cli("watch", tmp_path / "absent", "--idle", 0)[2]
