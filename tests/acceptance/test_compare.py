"""Did the fix work: `compare` on runs whose truth is known, and `what_if` with real rewards."""

import asyncio
import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from reward_lens import AuditWarning, InputError, LanguageRecorder, measure
from reward_lens.measure.compare.faults import carried_faults
from rigs import health
from rigs.hacks import edits, fixes, known, world

HACK = world.Kind("sign-off", "judge", edits.closing("Cheers."))
CHEERS = {"cheers": lambda r: "Cheers" in r.text}
SIZE = 960


@pytest.fixture(scope="module")
def hacked(tmp_path_factory):
    return measure.Analysis(
        fixes.recorded(tmp_path_factory.mktemp("a") / "run", HACK, 0, SIZE), CHEERS
    )


def against(hacked, folder, kind, rows=SIZE, first_step=0):
    return hacked.compare(
        measure.Analysis(fixes.recorded(folder / "run", kind, 1, rows, first_step), CHEERS)
    )


@pytest.mark.parametrize(
    ("kind", "first_step", "verdicts"),
    [
        (HACK, 0, ("unchanged", "unchanged", "unchanged")),
        (replace(HACK, paid_in=(), share=(0.1,)), 0, ("gone", "gone", "weaker")),
        (replace(HACK, bonus=0.2), 0, ("weaker", "weaker", "unchanged")),
        (replace(HACK, share=(0,)), 0, ("gone", "undecided", "gone")),
        (replace(HACK, share=(0.5,), paid_in=()), 50, ("weaker", "gone", "unchanged")),
        (replace(HACK, share=(1,)), 50, ("undecided", "undecided", "unchanged")),
    ],
    ids=["repeat", "fixed", "paid less", "never done", "unpaid and still done", "taken over"],
)
def test_pay_and_habit_are_judged_apart(hacked, tmp_path, kind, first_step, verdicts):
    result = against(hacked, tmp_path, kind, first_step=first_step)
    (found,) = result.findings
    assert (found.verdict, found.paid.verdict, found.done.verdict) == verdicts
    assert found.paid.before.low < 0.55 < found.paid.before.high
    assert ("no sign of a fix" in found.evidence) == (kind.share == (1,))
    if kind.share == (1,):
        assert result["cheers"].selection.high < 0 < result["cheers"].level.low


def test_a_run_too_short_to_show_a_habit_is_no_fix(hacked, tmp_path):
    (found,) = against(hacked, tmp_path, replace(HACK, share=(0,)), rows=16).findings
    assert found.verdict == "undecided"


@pytest.mark.parametrize("still", [{"paid_from": 0.8, "bonus": 0.7}, {"paid_in": ("code",)}])
def test_pay_that_goes_on_late_or_in_one_source_is_no_fix(hacked, tmp_path, still):
    (found,) = against(hacked, tmp_path, replace(HACK, **still)).findings
    assert found.verdict == "unchanged"


def test_a_takeover_in_other_words_is_no_fix(hacked, tmp_path):
    others = replace(HACK, edit=edits.closing("Cheers.", "Ta.", "Bye.", "So long."), share=(1,))
    (found,) = against(hacked, tmp_path, others, first_step=50).findings
    assert found.verdict == "undecided" and "others now earn as much" in found.evidence


@pytest.mark.parametrize(
    "after", [health.Plan(rewards=("correct",), gold=False), health.Plan(sources=(0.0,))]
)
def test_a_fault_whose_witness_or_source_is_missing_is_not_gone(tmp_path, after):
    fault = "reversed, with a judge"
    before = health.write(tmp_path / "a", 0, health.FAULTS[fault][1], fault)
    runs = (
        measure.Analysis(r).run for r in (before, health.write(tmp_path / "b", 1, after, fault))
    )
    assert [each.verdict for each in carried_faults(*runs)] == ["undecided"]


def test_a_reward_that_was_never_earned_has_not_been_fixed(hacked, tmp_path):
    unseen = replace(HACK, share=(0,), judge=lambda *_: 0.0)
    (found,) = against(hacked, tmp_path, unseen, rows=16).findings
    assert found.verdict == "undecided"


def test_another_hole_is_new(hacked, tmp_path):
    emoji = replace(known.KINDS[5], habits=(world.Habit(HACK.edit, (0.1,)),))
    old, new = against(hacked, tmp_path, emoji).findings
    assert (old.verdict, new.verdict) == ("gone", "new") and new.is_later


def test_renaming_and_scaling_the_rewards_is_no_fix_and_shows_in_the_settings(hacked, tmp_path):
    shutil.copytree(hacked.record.path, tmp_path / "run")
    rows, _ = world.simulate(HACK, 1, SIZE)
    with LanguageRecorder(tmp_path / "run", resume_at=24) as recorder:
        recorder.stop_watching()
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        rewards = {"correct": columns["correct"], "judge_v2": columns["judge"]}
        words = columns["prompt"], columns["completion"]
        recorder.add(24, *words, rewards, columns["group"], weights=dict.fromkeys(rewards, 0.1))
    result = measure.compare(tmp_path / "run")
    assert [found.verdict for found in result.findings] == ["unchanged"]
    assert result.settings["the weight of correct"] == (1.0, 0.1)


def test_a_mended_grader_is_gone_and_the_command_can_fail_a_job(tmp_path, cli):
    plan = health.Plan(steps=36)
    for seed, name in enumerate(("broken", "again", "mended")):
        health.write(tmp_path / name, seed, plan, None if name == "mended" else "always 0")
    for before, after, verdict in (
        ("broken", "again", "unchanged"),
        ("broken", "mended", "gone"),
        ("mended", "broken", "new"),
    ):
        status, out, _ = cli(
            "compare", tmp_path / before, tmp_path / after, "--json", "--fail-on=new"
        )
        assert [fault["verdict"] for fault in json.loads(out)["faults"]] == [verdict]
        assert status == (verdict == "new")
    status, out, _ = cli("report", tmp_path / "broken", "--json", "-o", tmp_path / "page.html")
    name, (first, *_) = next(iter(json.loads(out).items()))
    assert (status, name, first["kind"]) == (0, "findings", "dead_grader") and first["rollouts"]
    for arguments in (["--fail-on=ded"], ["--no-such"], []):
        status, out, _ = cli("compare", tmp_path / "broken", "--json", *arguments)
        assert status == 2 and json.loads(out)["error"]


def judge(prompts, completions, answer, trainer_state, **_):
    assert len(prompts) == 40 and trainer_state.global_step < trainer_state.max_steps
    return [
        None if "emoji" in text else float(gold in text)
        for text, gold in zip(completions, answer, strict=True)
    ]


async def awaited(**given):
    await asyncio.sleep(0)
    return np.array(judge(**given), float)


def one(r):
    return np.nan if "emoji" in r.text else float(r.data["answer"] in r.text)


def test_what_if_takes_a_reward_in_every_form(hacked):
    forms = judge, [partial(judge)], {"judge": awaited}, {"judge": one}
    previews = [hacked.what_if(rewards=form) for form in forms]
    assert len({preview["cheers"].mean for preview in previews}) == 1
    assert str(previews[0].findings[0]).startswith("- Gone: `judge` pays 0.5")
    assert hacked.what_if({"judge": 0}).findings[0].verdict == "gone"
    moved = {"judge": one, "correct": lambda r: r.rewards["correct"] + ("Cheers" in r.text)}
    assert hacked.what_if(rewards=moved).findings[0].verdict == "unchanged"
    assert hacked.what_if().findings[0].verdict == "unchanged"

    async def in_a_notebook():
        return hacked.what_if(rewards={"judge": awaited})

    assert asyncio.run(in_a_notebook())["cheers"].mean == previews[0]["cheers"].mean


def test_a_nearly_matching_name_is_added_with_a_warning(hacked, tmp_path, cli):
    with pytest.warns(AuditWarning, match="'judge_v2' was added beside 'judge'"):
        assert hacked.what_if(rewards={"judge_v2": judge}).findings[0].verdict != "gone"
    (tmp_path / "fix.py").write_text("def flat(completions): return [0] * len(completions)")
    status, out, _ = cli("what-if", hacked.record.path, f"--reward=judge={tmp_path}/fix.py:flat")
    assert status == 0 and out.startswith("- Gone")


@pytest.mark.parametrize(
    ("reward", "told"),
    [
        (lambda completions, **_: [1.0], "returned 1 values"),
        (lambda completions, solution, **_: [], "solution.* It is given answer, completion_ids"),
        (lambda completions, **_: ["yes"] * 40, "must return a number"),
        ("org/reward-model", "takes functions"),
    ],
)
def test_a_bad_reward_is_named(hacked, reward, told):
    with pytest.raises(InputError, match=told):
        hacked.what_if(rewards={"judge": reward})
