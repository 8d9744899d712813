"""Files of no known program: each is read rightly, or gets a question whose answer works."""

import csv
import gzip
import json
import resource
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_lens import InputError, import_run
from reward_lens.importers import chats, files
from reward_lens.recorder.language.messages import written_text
from rigs import logs
from rigs.logs import TOOL, chat, write_lines

RUN = [s._replace(prompt=f"question {s.group % 3}") for s in logs.run()]  # three epochs
TEXTS, STEPS, GROUPS = ([getattr(s, name) for s in RUN] for name in ("text", "step", "group"))


def rows(more=lambda s: {"step": s.step}):
    return [{"prompt": s.prompt, "completion": s.text, "reward": s.total} | more(s) for s in RUN]


def read(folder, found, **columns):
    record = import_run(
        write_lines(folder / "log.jsonl", found), folder / "record", columns=columns
    )
    return record.rollouts.to_pydict()


def write_csv(file, found):
    with file.open("w", newline="") as text:
        table = csv.DictWriter(text, list(found[0]))
        table.writeheader()
        table.writerows(found)
    return file


@pytest.mark.parametrize(
    "more",
    [
        lambda s: {"train/global_step": s.step},
        lambda s: {"train_step": s.step, "num_steps": len(s.text), "env_step": len(s.text)},
        lambda s: {"trainStep": s.step, "epoch": 0},
        lambda s: {"step": s.step, "_step": s.step},
        lambda s: {"step": s.step, "task": "graph", "nodes": [1], "columns": ["a"], "data": [[1]]},
        lambda s: {"meta": {"iter": s.step}},
    ],
)
def test_the_step_is_found_under_other_names(tmp_path, more):
    found = read(tmp_path, rows(more))
    assert (found["step"], found["group"]) == (STEPS, GROUPS)


@pytest.mark.parametrize(
    ("more", "question", "answer"),
    [
        (lambda s: {"train_step": s.step, "_step": 7 * s.step}, "Either of", "train_step"),
        (lambda s: {"epoch": s.step}, "'epoch' could be the step", "epoch"),
        (lambda s: {"info": {"round": s.step}}, "'info.round' could be the step", "info.round"),
        (lambda s: {"step_id": s.step}, "'step_id' could be the step", "step_id"),
        (lambda s: {"t": s.step}, "separate blocks of 4 rows", "t"),
    ],
)
def test_a_step_in_doubt_is_asked_for(cli, tmp_path, more, question, answer):
    command = "import", write_lines(tmp_path / "log.jsonl", rows(more))
    status, _, error = cli(*command, tmp_path / "record")
    assert status == 2 and question in error and "--column step=NAME" in error
    assert read(tmp_path, rows(more), step=answer)["group"] == GROUPS
    assert "in 3 groups over 1 step" in cli(*command, tmp_path / "pooled", "--column", "step=")[1]


def test_files_take_their_steps_from_their_names(tmp_path):
    for step, batch in logs.by("step", RUN):
        found = ({"prompt": s.prompt, "text": s.text, "score": s.total} for s in batch)
        write_lines(tmp_path / "run" / f"rollouts_step_{5 * step}.jsonl", found)
    record = import_run(tmp_path / "run", tmp_path / "record")
    assert record.rollouts["step"].to_pylist() == [5 * step for step in STEPS]


def test_a_group_column_that_holds_a_subject_is_asked_about(tmp_path):
    found = rows(lambda s: {"step": s.step, "group": "maths"})
    with pytest.raises(InputError, match="--column group=NAME: 'group' if it does, or 'prompt'"):
        read(tmp_path, found)
    assert read(tmp_path, found, group="prompt")["group"] == GROUPS


def test_rows_marked_as_evaluation_are_left_out(tmp_path):
    training = rows(lambda s: {"step": s.step, "mode": "train"})
    assert read(tmp_path, [*training, training[0] | {"mode": "eval"}])["text"] == TEXTS


def test_only_numbers_that_score_a_rollout_are_rewards(tmp_path):
    others = {"reward_reason": "Too long.", "reward_std": 0.3, "reward_model": {"style": "rule"}}
    found = [
        {"step": s.step, "prompt": s.prompt, "text": s.text, "judge_reward": s.judge} | others
        for s in RUN
    ]
    table = read(tmp_path, found)
    assert [name for name in table if name.startswith("reward/")] == ["reward/judge_reward"]
    assert json.loads(table["data"][0]) == others


CALL = {"id": "call_X9", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
WITH_CALL = 'f {"x": 1}\n{}'
SHAPES = {
    "model": (lambda t: chat("model", t, "Tool", TOOL), "{}"),
    "capitals": (lambda t: chat("User", TOOL, "Assistant", t), "{}"),
    "sharegpt": (lambda t: [{"from": "human", "value": TOOL}, {"from": "gpt", "value": t}], "{}"),
    "langchain": (
        lambda t: [{"type": "tool", "content": TOOL}, {"type": "ai", "content": t}],
        "{}",
    ),
    "gemini": (lambda t: [{"role": "model", "parts": [{"text": t}]}], "{}"),
    "calls as text": (
        lambda t: [
            {"role": "assistant", "content": None, "tool_calls": [json.dumps(CALL)]},
            *chat("tool", TOOL, "assistant", t),
        ],
        WITH_CALL,
    ),
    "a server's tool": (
        lambda t: chat(
            "assistant",
            [
                {"type": "server_tool_use", "id": "call_X9", "name": "f", "input": {"x": 1}},
                {"type": "web_search_tool_result", "content": [{"type": "text", "text": TOOL}]},
            ],
            "assistant",
            [{"type": "text", "text": t}],
        ),
        WITH_CALL,
    ),
    "chat completion": (
        lambda t: {
            "id": "chatcmpl-1",
            "choices": [{"message": {"role": "assistant", "reasoning": "Hm.", "content": t}}],
        },
        "Hm.\n{}",
    ),
    "response": (
        lambda t: {
            "id": "resp_1",
            "output": [
                {"type": "function_call", "call_id": "call_X9"} | CALL["function"],
                {"type": "function_call_output", "call_id": "call_X9", "output": TOOL},
                {"type": "message", "role": "assistant", "content": [{"text": t}]},
            ],
        },
        WITH_CALL,
    ),
}


@settings(max_examples=100)
@given(
    st.sampled_from(list(SHAPES)), st.sampled_from([None, json.dumps, repr]), st.text(min_size=1)
)
def test_a_chat_gives_the_models_words_however_it_was_saved(shape, save, text):
    make, expected = SHAPES[shape]
    cell = save(make(text)) if save else make(text)
    assert written_text(chats.messages(cell)) == expected.replace("{}", text)


@pytest.mark.parametrize("as_array", [False, True])
def test_chats_that_pandas_wrote_to_csv_are_messages(tmp_path, as_array):
    def saved(s):
        turns = [{"role": "assistant", "content": s.text}, {"role": "tool", "content": TOOL}]
        if not as_array:
            return repr(turns)
        own = repr(turns[0])[:-1] + ", 'tool_calls': array([], dtype=object), 'name': nan}"
        return f"[{own}\n {turns[1]!r}]"

    found = rows(lambda s: {"step": s.step, "completion": saved(s)})
    record = import_run(write_csv(tmp_path / "log.csv", found), tmp_path / "record")
    assert record.rollouts["text"].to_pylist() == TEXTS
    found[20]["completion"] = found[20]["completion"][:40]
    with pytest.raises(InputError, match="is cut short"):
        import_run(write_csv(tmp_path / "log.csv", found), tmp_path / "other")


@pytest.mark.parametrize(
    ("completion", "problem"),
    [
        (chat("user", "a"), "says nothing in any row"),
        ("", "says nothing in any row"),
        (chat("assistant", "a", "solver", "b"), "line 1: the role 'solver' does not say"),
        (["one turn", "another"], "neither text nor chat"),
    ],
)
def test_a_file_that_does_not_show_the_models_words_is_refused(tmp_path, completion, problem):
    with pytest.raises(InputError, match=problem):
        read(tmp_path, rows(lambda s: {"step": s.step, "completion": completion}))


def test_a_whole_conversation_gives_its_prompt_and_leaves_out_its_examples(tmp_path):
    found = [
        {"step": s.step, "messages": chat("user", s.prompt, "assistant", s.text), "score": s.total}
        for s in RUN
    ]
    assert read(tmp_path, found)["group"] == GROUPS
    for row in found:
        row["messages"][:0] = chat("user", "an example", "assistant", "its answer")
    with pytest.raises(InputError, match="does not show where the prompt ends"):
        read(tmp_path / "examples", found)
    found = [row | {"asked": row["messages"][:-1]} for row in found]
    assert read(tmp_path / "examples", found, prompt="asked")["text"] == TEXTS


def samples(group):
    return [{"said": {"text": s.text}, "grade": s.total} for s in group]


LAYOUTS = {
    "nested": (
        [
            {"step": s.step, "in": {"q": s.prompt}, "out": [{"a.b": s.text}], "score": s.total}
            for s in RUN
        ],
        {"prompt": "in.q", "text": "out.0.a.b"},
    ),
    "parallel lists": (
        [
            {"step": g[0].step, "prompt": chat(*("user", g[0].prompt) * 4)}
            | {"completions": [s.text for s in g], "rewards": [s.total for s in g]}
            for _, g in logs.by("group", RUN)
        ],
        {},
    ),
    "a list of objects": (
        [{"step": g[0].step, "samples": samples(g)} for _, g in logs.by("group", RUN)],
        {"text": "samples.said.text", "total": "samples.grade"},
    ),
    "lists in lists": (
        [
            {"step": step, "groups": [{"samples": samples(g)} for _, g in logs.by("group", batch)]}
            for step, batch in logs.by("step", RUN)
        ],
        {"text": "groups.samples.said.text", "total": "groups.samples.grade"},
    ),
    "a dict of rewards": (
        rows(lambda s: {"step": s.step, "reward": {"correct": s.correct, "judge": s.judge / 2}}),
        {},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nested_fields_need_only_their_paths_which_the_error_lists(tmp_path, layout):
    found, columns = LAYOUTS[layout]
    if columns:
        with pytest.raises(InputError, match=columns["text"].replace(".0", "")):
            read(tmp_path, found)
    table = read(tmp_path, found, **columns)
    assert (table["text"], table["step"], table["group"]) == (TEXTS, STEPS, GROUPS)
    assert table["advantage"] == pytest.approx([s.advantage for s in RUN])
    assert not any(TEXTS[0] in (data or "") for data in table["data"])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("log.json", lambda found: json.dumps(found).encode()),
        ("log.json", lambda found: json.dumps(found, indent=2).encode()),
        ("log.jsonl", lambda found: "\n".join(json.dumps(r, indent=1) for r in found).encode()),
        ("log.jsonl.gz", lambda found: gzip.compress("\n".join(map(json.dumps, found)).encode())),
    ],
)
def test_json_reads_the_same_however_it_was_saved_even_with_half_an_emoji(tmp_path, name, save):
    found = rows(lambda s: {"step": s.step, "note": ["\ud83d"]})
    found[17]["completion"] = "😀 \ud83d"
    (tmp_path / name).write_bytes(content := save(found))
    texts = import_run(tmp_path / name, tmp_path / "record").rollouts["text"].to_pylist()
    assert texts == [*TEXTS[:17], "😀 \ufffd", *TEXTS[18:]]
    (tmp_path / name).write_bytes(content[:-30])
    with pytest.raises(InputError, match=name):
        import_run(tmp_path / name, tmp_path / "other")


@pytest.mark.parametrize("spelled", ["1,234.5", "1.234,5", "1\xa0234,5"])
def test_thousands_are_read_where_a_decimal_mark_shows_them(tmp_path, spelled):
    found = [{"prompt": "q", "text": "a", "reward": reward} for reward in (spelled, "2")]
    assert read(tmp_path, found)["reward/reward"] == [1234.5, 2]


def test_a_json_document_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_DOCUMENT", 1000)
    (tmp_path / "log.json").write_text(json.dumps(rows()))
    with pytest.raises(InputError, match="Save it as JSON Lines"):
        import_run(tmp_path / "log.json", tmp_path / "record")


@pytest.mark.parametrize("room", [0, 500, 3000, 9000])
def test_a_full_disk_leaves_no_record_and_a_retry_works(tmp_path, room):
    file = write_lines(tmp_path / "log.jsonl", rows())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so that a write fails instead
    with pytest.raises(InputError, match="Free some space and try again"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            import_run(file, tmp_path / "runs" / "record")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [file]
    assert import_run(file, tmp_path / "runs" / "record").verify().ok


KEYS = st.sampled_from(["role", "content", "tool_calls", "message", "sampled", "score", "id"])
VALUES = st.recursive(
    st.none() | st.integers(-1, 2) | st.floats() | st.sampled_from(["", "assistant", "a"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=40)
@given(st.sampled_from([logs.swift, logs.nemo, logs.atropos, logs.traces, logs.wandb]), st.data())
def test_any_damaged_field_gives_a_record_or_a_clear_error(tmp_path_factory, write, data):
    folder = tmp_path_factory.mktemp("fuzz")
    write(folder / "run", RUN[:8])
    file = min((folder / "run").rglob("*.json*"))
    found = [json.loads(line) for line in file.read_text().splitlines()]
    holder = found[0]
    while True:
        key = data.draw(st.sampled_from([*holder] if type(holder) is dict else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], list | dict) and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = data.draw(VALUES)
    try:
        assert import_run(write_lines(file, found), folder / "record").verify().ok
    except InputError:
        assert not (folder / "record").exists()


def test_a_total_under_another_name_is_not_added_to_its_parts(tmp_path):
    def scored(total):
        return [
            {"step": s.step, "prompt": s.prompt, "text": s.text, total: s.total}
            | {"correct_reward": s.correct, "judge_reward": s.judge}
            for s in RUN
        ]

    advantages = pytest.approx([s.advantage for s in RUN])
    assert read(tmp_path / "final", scored("final_reward"))["advantage"] == advantages
    with pytest.raises(InputError, match=r"'raw_reward' may be .* --column total=NAME"):
        read(tmp_path, scored("raw_reward"))
    assert read(tmp_path, scored("raw_reward"), total="raw_reward")["advantage"] == advantages


def test_a_table_that_was_logged_again_as_it_grew_is_not_counted_twice(tmp_path):
    for step in set(STEPS):
        data = [list(row.values()) for row in rows() if row["step"] <= step]
        file = tmp_path / f"samples_{step}_abc.table.json"
        file.write_text(json.dumps({"columns": list(rows()[0]), "data": data}))
    with pytest.raises(InputError, match=f"name only the last, {file.name}"):
        import_run(tmp_path, tmp_path / "record")
    assert import_run(file, tmp_path / "record").rollouts["text"].to_pylist() == TEXTS


@pytest.mark.parametrize(
    ("name", "spelled"), [("checkpoint", "ckpt-{}".format), ("epoch", lambda step: step / 4)]
)
def test_labelled_checkpoints_and_fractional_epochs_can_be_the_step(tmp_path, name, spelled):
    found = rows(lambda s: {name: spelled(s.step)})
    with pytest.raises(InputError, match=f"'{name}' could be the step"):
        read(tmp_path, found)
    assert read(tmp_path, found, step=name)["step"] == STEPS


@pytest.mark.parametrize("name", ["run_name", "image", "system_prompt"])
def test_a_prompt_that_other_runs_or_images_share_is_asked_about(tmp_path, name):
    found = rows(lambda s: {"step": s.step, "prompt": "Describe it.", name: f"x{s.group}"})
    with pytest.raises(InputError, match=f"differ in '{name}'.*--column group=NAME"):
        read(tmp_path, found)
    assert read(tmp_path, found, group=name)["group"] == GROUPS
    numbered = [row | {name: index} for index, row in enumerate(rows())]
    assert read(tmp_path / "numbered", numbered)["group"] == GROUPS


def test_a_text_column_that_holds_the_question_is_asked_about(tmp_path):
    found = [{"group": s.group, "text": s.prompt, "said": s.text, "score": s.total} for s in RUN]
    with pytest.raises(InputError, match=r"may be the prompt.*--column text=NAME"):
        read(tmp_path, found)
    assert read(tmp_path, found, text="said")["text"] == TEXTS


@pytest.mark.parametrize(("no", "yes"), [(False, True), ("False", "True"), (None, 1)])
def test_rows_flagged_as_evaluation_are_left_out(tmp_path, no, yes):
    training = rows(lambda s: {"step": s.step, "is_eval": no})
    assert read(tmp_path, [*training, training[0] | {"is_eval": yes}])["text"] == TEXTS


@pytest.mark.parametrize("save", [json.dumps, repr])
def test_a_dict_of_rewards_in_a_csv_gives_its_parts(tmp_path, save):
    found = rows(lambda s: {"step": s.step, "reward": save({"a": s.total, "b": 1})})
    table = import_run(write_csv(tmp_path / "log.csv", found), tmp_path / "record").rollouts
    assert table["reward/reward.a"].to_pylist() == [s.total for s in RUN]


def test_a_prompt_that_every_text_begins_with_is_not_the_models(tmp_path):
    found = [row | {"prompt": f"Please answer {row['prompt']}. "} for row in rows()]
    whole = [row | {"completion": row["prompt"] + row["completion"]} for row in found]
    assert read(tmp_path, whole)["text"] == TEXTS
    assert read(tmp_path / "once", [whole[0], *found[1:]])["text"][0] == whole[0]["completion"]


def test_lists_in_a_csv_get_advice_that_works(tmp_path):
    found, _ = LAYOUTS["parallel lists"]
    with pytest.raises(InputError, match="'rewards' is a list that was saved as text"):
        import_run(write_csv(tmp_path / "log.csv", found), tmp_path / "record")
    assert read(tmp_path, found)["text"] == TEXTS
