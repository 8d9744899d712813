"""Each program's files give the run that wrote them."""

import json

import pytest

from reward_lens import InputError, import_run, measure
from rigs import logs
from rigs.logs import TOOL, chat, write_lines

RUN = logs.run()


def imported(folder, **options):
    return import_run(folder / "run", folder / "record", **options)


def column(record, name):
    return record.rollouts[name].to_pylist()


@pytest.mark.parametrize(
    ("write", "name", "rewards"),
    [
        (logs.verl, "verl", {"correct": 1, "judge": 0.5}),
        (logs.wandb, "trl", {"correct": 1, "judge": 0.5}),
        (logs.swift, "ms-swift", {"correct": 1, "judge": 0.5}),
        (logs.prime, "traces", {"correct": 1, "judge": 0.5}),
        (logs.traces, "traces", {"correct": 1, "judge": 0.5}),
        (logs.nemo, "nemo-rl", {"rewards": 1}),
        (logs.atropos, "atropos", {"scores": 1}),
    ],
)
def test_a_format_gives_the_run_that_wrote_it(tmp_path, write, name, rewards):
    write(tmp_path / "run", RUN)
    record = imported(tmp_path)
    assert record.config["source"] == name
    assert column(record, "text") == [s.text for s in RUN]
    assert column(record, "group") == [s.group for s in RUN]
    assert column(record, "step") == [0 if name == "atropos" else s.step for s in RUN]
    assert column(record, "advantage") == pytest.approx([s.advantage for s in RUN])
    rows = record.rollouts.to_pylist()
    assert all(row["prompt"].endswith(s.prompt) for row, s in zip(rows, RUN, strict=True))
    assert {name: rows[0][f"weight/{name}"] for name in rewards} == rewards
    totals = [sum(row[f"reward/{name}"] * w for name, w in rewards.items()) for row in rows]
    assert totals == pytest.approx([s.total for s in RUN])
    assert set(measure.selection(record).shares) == set(rewards)
    assert rows[0]["tokens"] == (2 if name in ("traces", "nemo-rl", "atropos") else None)
    assert "[" not in (rows[0]["data"] or "")  # no list of tokens is taken for a dataset column


CALL = '<tool_call>\n{"name": "f"}\n</tool_call>'
RESULT = f"<tool_response>\n{TOOL}\n</tool_response>"


@pytest.mark.parametrize(
    ("output", "text"),
    [
        (f"{CALL}\nuser\n{RESULT}\nassistant\nDone.", f"{CALL}\nDone."),
        (f"{CALL}user\n{RESULT}\n{RESULT}\nassistant\nDone.", f"{CALL}\nDone."),
        (f"{CALL}\nuser\n{RESULT}\nassistant\nA\nuser\n{RESULT}\n", f"{CALL}\nA"),
        (f"{CALL}\nuser\n{RESULT[:-20]}", CALL),
        (f"{CALL}{RESULT}Done.", f"{CALL}\nDone."),
        (f"Is it 3?\nuser\n{TOOL}\nassistant\nThen 4.", "Is it 3?\nThen 4."),
        (f"It is 3user\n{TOOL}\nassistant\nThen 4.", "It is 3\nThen 4."),
        (f'{{"name": "f"}}ipython\n\n{TOOL}assistant\n\nDone.', '{"name": "f"}\nDone.'),
        (f"A<|im_end|>\n<|im_start|>user\n{TOOL}<|im_end|>\n<|im_start|>assistant\nB", "A\nB"),
        (f"<search>q</search>\n<information>{TOOL}</information>B", "<search>q</search>\nB"),
        (f"<search>q</search> <result>{TOOL}</result>B", "<search>q</search>\nB"),
        (f"A[TOOL_RESULTS]{TOOL}[/TOOL_RESULTS]B", "A\nB"),
        (f"A<\uff5ctool▁output▁begin\uff5c>{TOOL}<\uff5ctool▁output▁end\uff5c>B", "A\nB"),
        (f"A<|start|>functions.f to=assistant<|message|>{TOOL}<|end|>B", "A\nB"),
        ("It is <result>4</result>.", None),
        (f"I await a <tool_response>. {RESULT} B", "I await a <tool_response>.\nB"),
        ("Ask the user\nand then my assistant\nagain.", None),
        ("<information>My own heading</information>", None),
        ('[{"role": "user", "content": "A chat that I was asked to write"}]', None),
    ],
)
def test_only_the_models_turns_of_a_verl_output_are_its_text(tmp_path, output, text):
    logs.verl(tmp_path / "run", [s._replace(text=output) for s in RUN[:4]])
    record = imported(tmp_path)
    assert set(column(record, "text")) == {text or output}
    assert any("turns of a tool" in note for note in record.notes) == bool(text)
    assert not text or TOOL[:10] in column(record, "messages")[0]


def test_a_verl_rollout_with_several_outputs_counts_once(tmp_path):
    rows = logs.verl_rows(RUN[:4])
    rows.insert(1, rows[0] | {"uid": "u0_0_1", "output": "its last output"})
    write_lines(tmp_path / "run" / "1.jsonl", rows)
    record = imported(tmp_path)
    assert column(record, "text") == ["its last output", *(s.text for s in RUN[1:4])]
    assert column(record, "advantage") == pytest.approx([s.advantage for s in RUN[:4]])


def held_out(seed, groups=3, size=4):
    samples = logs.run(seed + 100, 1, groups, size)
    return [s._replace(prompt=f"held-out {s.group}") for s in samples]


@pytest.mark.parametrize(
    ("evaluated", "sign"),
    [((3, 6, 7), "recurring"), ((3, 6), "in part"), ((5,), "state"), ((0, 7), "start"), ((7,), 2)],
)
def test_a_trl_step_that_an_evaluation_overwrote_is_left_out(tmp_path, evaluated, sign):
    run = logs.run(steps=7)
    logs.trl(tmp_path / "run", run)
    for step in evaluated:
        batch = held_out(step, 6, 2) if sign == 2 else held_out(step)
        if sign == "in part":
            batch = [s for s in run if s.step == step - 1][8:] + held_out(step, 2)
        logs.trl_file(tmp_path / "run", batch, step)
    if sign == "state":
        history = [{"step": 4, "loss": 0}, {"step": 5, "loss": 0}, {"step": 5, "eval_loss": 0}]
        write_lines(tmp_path / "run/checkpoint-7/trainer_state.json", [{"log_history": history}])
    record = imported(tmp_path)
    assert column(record, "text") == [s.text for s in run if s.step + 1 not in evaluated]
    assert f"step(s) {', '.join(map(str, evaluated))} was left out" in " ".join(record.notes)


@pytest.mark.parametrize("prompts", [1, 3, 6, 9])
def test_epochs_over_unshuffled_prompts_are_not_taken_for_evaluations(tmp_path, prompts):
    run = [s._replace(prompt=f"q{s.group % prompts}") for s in logs.run(steps=7)]
    logs.trl(tmp_path / "run", run)
    assert column(imported(tmp_path), "text") == [s.text for s in run]


def test_a_log_of_nothing_but_evaluations_is_refused_and_the_advice_works(tmp_path):
    logs.trl_file(tmp_path / "run", held_out(0), 0)
    with pytest.raises(InputError, match=r"none is training data.*--format table"):
        imported(tmp_path)
    assert imported(tmp_path, format="table").rollouts.num_rows == 12


def test_swifts_evaluations_and_the_steps_before_a_resume_are_left_out(tmp_path):
    first, second, third = (batch for _, batch in logs.by("step", RUN))
    lost = logs.run(seed=1, steps=1)
    batches = [(first, 1), (held_out(0), 1), (lost, 2), (lost[::-1], 3), (second, 2), (third, 3)]
    write_lines(tmp_path / "run/completions.jsonl", (logs.swift_line(*b) for b in batches))
    assert column(imported(tmp_path), "text") == [s.text for s in RUN]


def test_swifts_groups_are_found_where_turns_make_their_prompts_differ(tmp_path):
    batch = [s._replace(prompt=f"{s.prompt} {row}") for row, s in enumerate(RUN[:12])]
    line = logs.swift_line(batch, 1) | {"num_turns": [2, 3] * 6}
    write_lines(tmp_path / "run/completions.jsonl", [line])
    assert column(imported(tmp_path), "group") == [s.group for s in batch]


def test_parallel_lists_of_unequal_length_are_refused(tmp_path):
    line = logs.swift_line(RUN[:12], 1)
    write_lines(tmp_path / "run/completions.jsonl", [line | {"judge": line["judge"][1:]}])
    with pytest.raises(InputError, match="line 1 has 12 of 'completion' and 11 of 'judge'"):
        imported(tmp_path)


def test_traces_that_were_not_trained_on_are_left_out(tmp_path):
    others = [
        logs.episode(RUN[0], work="eval"),
        logs.episode(RUN[0], agent={"name": "judge", "trainable": False}),
        logs.episode(RUN[0], dropped="timeout"),
    ]
    write_lines(tmp_path / "run/traces.jsonl", [*others, *map(logs.episode, RUN)])
    record = imported(tmp_path)
    assert column(record, "text") == [s.text for s in RUN]
    assert sum(note.startswith("1 trace(s)") for note in record.notes) == 3


def test_bare_traces_are_grouped_by_task_and_keep_each_ones_weight(tmp_path):
    rows = [logs.episode(s)["traces"][0] for s in RUN]
    for row in rows[4:8]:
        row["rewards"]["judge"]["weight"] = 2.0
    rows[-1] |= {"rewards": {"correct": None, "judge": None}, "nodes": []}  # it failed to start
    write_lines(tmp_path / "run/traces.jsonl", rows)
    record = imported(tmp_path)
    assert column(record, "group") == [s.group for s in RUN]
    weighted = [s.judge * (2 if s.group == 1 else 0.5) for s in RUN[:-1]]
    assert column(record, "reward/judge") == [*weighted, None]


def test_nemo_turns_that_a_template_opens_are_known_by_it(tmp_path):
    def templated(*turns):
        return [f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in chat(*turns)]

    contents = (
        templated("system", "Hi", "user", s.prompt, "assistant", s.text, "user", TOOL) for s in RUN
    )
    rows = [{"idx": i, "content": [c], "rewards": [i % 2]} for i, c in enumerate(contents)]
    write_lines(tmp_path / "run/train_data_step1.jsonl", rows)
    assert column(imported(tmp_path), "text") == [s.text for s in RUN]


def test_nemo_turns_that_the_mask_contradicts_are_refused_and_the_advice_works(tmp_path):
    rows = [
        {"idx": i, "content": [["Be brief.", s.prompt, s.text, TOOL]], "rewards": [s.total]}
        | {"token_loss_mask": [[0, 0, 1, 0]]}
        for i, s in enumerate(RUN)
    ]
    write_lines(tmp_path / "run/train_data_step1.jsonl", rows)
    with pytest.raises(InputError, match=r"prompt=content\.0\.1 --column text=content\.0\.2"):
        imported(tmp_path)
    advised = {"prompt": "content.0.1", "text": "content.0.2", "total": "rewards.0"}
    record = imported(tmp_path, columns=advised)
    assert column(record, "text") == [s.text for s in RUN]


def test_atropos_tokens_that_were_decoded_into_a_user_turn_are_parted(tmp_path):
    template = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>"
    line = {"tokens": [[1]] * 4, "masks": [[1]] * 4, "scores": [s.total for s in RUN[:4]]}
    file = write_lines(tmp_path / "run/groups.jsonl", [line])
    with pytest.raises(InputError, match="which words are the model's"):
        imported(tmp_path)
    chats = [chat("user", template.format(s.prompt, s.text)) for s in RUN[:4]]
    file.write_text(json.dumps(line | {"messages": chats}))
    assert column(imported(tmp_path), "text") == [s.text for s in RUN[:4]]
