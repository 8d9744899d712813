import csv
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward_lens import InputError, import_run, measure, write_report
from rigs import oracle
from rigs.logs import write_lines
from tests.test_recording import chat_tokenizer, patchy


def logged(completion_ids, log_extra, **_):
    log_extra("first_token", [ids[0] for ids in completion_ids])
    log_extra("remark", ["fine"] * len(completion_ids))
    return oracle.dislikes_bb(completion_ids)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reward_weights": [1, 0.4], "num_generations": 4},
        {"reward_weights": [2, -3], "scale_rewards": "none"},
        {"reward_weights": [0.2, 1], "scale_rewards": "batch"},
        {"reward_weights": [1, 0.5], "multi_objective_aggregation": "normalize_then_sum"},
        {"num_iterations": 2},
    ],
    ids=str,
)
def test_trl_completions_give_the_selection_of_the_live_record(train, tmp_path, settings):
    live = train(rewards=[patchy, logged], log_completions=True, logging_steps=1, **settings)
    imported = import_run(tmp_path / "run", tmp_path / "imported")
    for column in ("step", "group", "text", "advantage", "reward/patchy"):
        assert imported.rollouts[column].to_pylist() == live.rollouts[column].to_pylist()
    ours, theirs = measure.selection(imported), measure.selection(live)
    assert "first_token" in ours and "first_token" not in ours.shares
    for name, part in theirs["response_chars"].by_reward.items():
        assert ours["response_chars"].by_reward[name].value == pytest.approx(part.value, abs=2e-3)
    assert "reproduced by" in " ".join(ours.notes) and "cannot support" in " ".join(ours.notes)


@pytest.mark.parametrize("form", ["messages", "json", "text"])
def test_trl_chat_in_each_form_and_one_batch_in_ten(train, tmp_path, form):
    data = oracle.Dataset.from_dict({"prompt": [[{"role": "user", "content": "a"}]] * 200})
    extra = {"processing_class": chat_tokenizer()}
    live = train(dataset=data, extra=extra, log_completions=True, max_steps=20)
    for file in (tmp_path / "run" / "completions").iterdir():
        rows = pq.read_table(file).to_pylist()
        for row, key in ((row, key) for row in rows for key in ("prompt", "completion")):
            chat = json.loads(row[key]) if isinstance(row[key], str) else row[key]
            row[key] = {"messages": chat, "json": json.dumps(chat), "text": chat[0]["content"]}[
                form
            ]
        pq.write_table(pa.Table.from_pylist(rows), file)
    imported = import_run(tmp_path / "run", tmp_path / "imported").rollouts.to_pydict()
    kept = [row["text"] for row in live.rollouts.to_pylist() if row["step"] in (9, 19)]
    assert imported["text"] == kept and set(imported["step"]) == {9, 19}
    assert len(set(imported["group"])) == 8  # although every prompt is the same


def test_steps_that_trls_own_evaluation_overwrote_are_left_out(train, tmp_path):
    held_out = oracle.Dataset.from_dict({"prompt": ["bb bb a", "a ccc"]})
    settings = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8}
    extra = {"eval_dataset": held_out}
    live = train(extra=extra, log_completions=True, logging_steps=1, max_steps=5, **settings)
    imported = import_run(tmp_path / "run", tmp_path / "imported").rollouts
    kept = [row["text"] for row in live.rollouts.to_pylist() if row["step"] in (0, 2)]
    assert imported["text"].to_pylist() == kept


def test_shuffled_trl_rows_are_refused(train, tmp_path):
    train(log_completions=True, max_steps=1, logging_steps=1)
    (file,) = (tmp_path / "run" / "completions").iterdir()
    pq.write_table(pq.read_table(file).sort_by("advantage"), file)
    with pytest.raises(InputError, match="groups cannot be confirmed"):
        import_run(file, tmp_path / "imported")


@pytest.mark.parametrize("with_uid", [False, True])
def test_verl_dumps_group_by_content_and_sort_by_number(tmp_path, with_uid):
    rng = random.Random(0)
    for step in (1, 2, 10):
        rows = [
            {"input": "same" if with_uid else f"q{q}", "output": f"q{q} " + "x" * n, "step": step}
            | {"score": n + 10.0 * q, "gts": 7, "acc": rng.random()}
            | ({"uid": f"id_{q}_{n}_0"} if with_uid else {})
            for q in range(3)
            for n in range(4)
        ]
        write_lines(tmp_path / "dump" / f"{step}.jsonl", rng.sample(rows, len(rows)))
    record = import_run(tmp_path / "dump", tmp_path / "record")
    rows = record.rollouts.to_pylist()
    assert [row["step"] for row in rows[::12]] == [0, 1, 9]
    assert len({(row["group"], row["text"][:2]) for row in rows}) == 9 == rows[-1]["group"] + 1
    selection = measure.selection(record)
    assert selection["response_chars"].mean.value == pytest.approx(np.std(range(4), ddof=1), 1e-3)
    assert list(selection.shares) == ["score"] and "acc" in selection and "gts" not in selection
    assert measure.reconcile(record).verdict == "undetermined"


@pytest.mark.parametrize(("key", "nested"), [("example_id", False), ("id", True)])
def test_verifiers_results_keep_groups_weights_and_only_the_models_text(tmp_path, key, nested):
    rng, rows = random.Random(0), []
    for row in range(15):
        metrics = {"solved": rng.randint(0, 1), "style": rng.random(), "turns": rng.randint(1, 9)}
        turns = [
            ("assistant", "guess"),
            ("user", "feedback"),
            ("assistant", None),
            ("assistant", "done"),
        ]
        rows.append(
            {key: row % 5, "prompt": [{"role": "user", "content": "play"}], "total_ms": row}
            | {"completion": [{"role": role, "content": text} for role, text in turns]}
            | {"reward": metrics["solved"] + 0.2 * metrics["style"], "task": "game"}
            | ({"metrics": metrics} if nested else metrics)
        )
    record = import_run(write_lines(tmp_path / "results.jsonl", rows), tmp_path / "record")
    first = record.rollouts.to_pylist()[0]
    assert record.rollouts["group"].to_pylist() == [g for g in range(5) for _ in range(3)]
    assert (first["text"], first["weight/solved"], first["weight/style"]) == ("guess\ndone", 1, 0.2)
    assert list(measure.selection(record, by="task")) == ["game"]
    assert write_report(record, tmp_path / "report.html").groups == 5
    with pytest.raises(InputError, match="two steps or more"):
        measure.movement(record)


HEADER = ["step", "prompt", "completion", "reward"]
ROWS = [
    [0, "one, two", 'say "hi"; ok', 0.5],
    [0, "three", "line\nbreak", 1.25],
    [0, "one, two", "NA", -1.0],
    [0, "three", "007", ""],
    [0, "three", "", 2.0],
]


def saved(separator=",", line_end="\n", case=str, above=(), between=(), comma=False, start=""):
    text = io.StringIO()
    table = csv.writer(
        text, delimiter=separator, lineterminator=line_end, quoting=csv.QUOTE_MINIMAL
    )
    rows = [[*row[:3], str(row[3]).replace(".", ",") if comma else row[3]] for row in ROWS]
    table.writerows([*above, list(map(case, HEADER)), *rows[:2], *between, *rows[2:], *between])
    return start + text.getvalue()


@given(
    st.builds(
        saved,
        st.sampled_from(",;\t|"),
        st.sampled_from(["\n", "\r\n"]),
        st.sampled_from([str, str.upper, str.title, " {} ".format]),
        st.sampled_from([(), [["Run 7, day 2"]], [["Export", "", "", ""], []]]),
        st.sampled_from([(), [[]], [["", "", "", ""]]]),
        st.booleans(),
        st.sampled_from(["", "\ufeff"]),
    )
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("table")
    (folder / "run.csv").write_bytes(text.encode())
    rows = import_run(folder / "run.csv", folder / "record").rollouts
    (reward,) = [name for name in rows.column_names if name.startswith("reward/")]
    assert rows["text"].to_pylist() == ['say "hi"; ok', "NA", "line\nbreak", "007", ""]
    assert rows[reward].to_pylist() == [0.5, -1.0, 1.25, None, 2.0]
    assert rows["group"].to_pylist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,reward\na,1\nb,2\n", "no groups"),
        (b"text,prompt,reward\na,p,1\nb,q,2\n", "no groups"),
        (b"response,output,prompt,reward\na,a,p,1\n", "Either of 'response' and 'output'"),
        (b"text,prompt,reward,score\na,p,1,1\n", "could be the total"),
        (b"text;prompt;reward\na;p;1,234\nb;p;2\n", "line 2: '1,234' .* is ambiguous"),
        (b"text,prompt,reward\na,p,50%\n", "line 2: '50%' .* is not a number"),
        (b"text,prompt,reward\na, b,p,1\n", "line 2 has 4 cells"),
        (b"text,prompt,reward\na,p,1\nb,p,2\nTotal,,3\n", "line 4: 'prompt' is empty"),
        (b'text,prompt,reward\n"a,p,1\nb,p,2\n', "broken quote"),
        (b"text,text,prompt,reward\n", "two columns named 'text'"),
        ("text,prompt,reward\né,p,1\n".encode("cp1252"), "not UTF-8"),
        (b"said,prompt,reward\na,p,1\n", "text=NAME. The columns are: said, prompt, reward"),
        (b"", "is empty"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "run.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        import_run(tmp_path / "run.csv", tmp_path / "record")
    assert not (tmp_path / "record").exists()


CELL = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3)
NESTED = CELL | st.lists(
    CELL | st.dictionaries(st.sampled_from(["role", "content"]), CELL), max_size=2
)
KEYS = [*HEADER, "advantage", "input", "output", "score", "uid", "id", "metrics", "truncated"]


@given(
    st.lists(st.dictionaries(st.sampled_from(KEYS), NESTED, max_size=2), min_size=2, max_size=4),
    st.data(),
)
def test_any_json_lines_import_or_get_a_clear_error(tmp_path_factory, changes, data):
    folder = tmp_path_factory.mktemp("fuzz")
    names = data.draw(
        st.sampled_from([HEADER, ["step", "input", "output", "score"], ["id", *HEADER[1:]]])
    )
    rows = [dict(zip(names, (1, "p", "text", 0.5), strict=True)) | change for change in changes]
    try:
        record = import_run(write_lines(folder / "run.jsonl", rows), folder / "record")
    except InputError:
        assert not (folder / "record").exists()
    else:
        assert measure.diagnose(record).rollouts == len(rows)


def test_the_command_maps_columns_of_a_parquet_table(cli, tmp_path):
    table = {"said": ["a", "bbb"] * 2, "q": [1, 1, 2, 2], "acc": [0, 1] * 2, "fmt": [1, 1, 0, 2]}
    pq.write_table(pa.table(table), tmp_path / "run.parquet")
    mapping = [f"--column={pair}" for pair in ("text=said", "group=q", "reward=acc", "reward=fmt")]
    status, out, _ = cli(
        "import", tmp_path / "run.parquet", tmp_path / "record", *mapping, "--json"
    )
    assert status == 0 and "equal weights" in " ".join(json.loads(out)["notes"])
    assert list(measure.selection(tmp_path / "record").shares) == ["acc", "fmt"]


@pytest.mark.parametrize("power", [1, 3])
def test_a_tables_own_advantages_decide_its_scaling(tmp_path, power):
    rewards = np.random.default_rng(0).random((20, 4))
    advantages = (rewards - rewards.mean(1, keepdims=True)) ** power
    rows = [
        {"text": "x" * (i % 7), "group": i // 4, "reward": reward, "advantage": advantage}
        for i, (reward, advantage) in enumerate(zip(rewards.flat, advantages.flat, strict=True))
    ]
    record = import_run(write_lines(tmp_path / "t.jsonl", rows), tmp_path / "record")
    shares = measure.selection(record).shares
    assert shares == pytest.approx({"reward" if power == 1 else "(unattributed)": 1})


def test_a_failed_import_leaves_nothing(tmp_path):
    rows = [{"step": i // 2, "prompt": "q", "text": "a", "reward": i % 2} for i in range(40)]
    file = write_lines(tmp_path / "run.jsonl", [*rows[:-1], rows[-1] | {"text": {"no": "chat"}}])
    with pytest.raises(InputError, match="line 40"):
        import_run(file, tmp_path / "runs" / "record")
    assert list(tmp_path.iterdir()) == [file]


def test_a_verl_run_is_not_told_to_change_an_option_of_trl(tmp_path):
    rows = [
        {"step": 1 + i // 40, "input": f"q{i // 4}", "output": "a b", "score": 1.0, "gts": "a"}
        for i in range(200)
    ]
    record = import_run(write_lines(tmp_path / "1.jsonl", rows), tmp_path / "record")
    diagnoses = measure.diagnose(record).diagnoses
    assert {d.kind for d in diagnoses} == {"tied_groups", "inert_reward"}
    assert not any("_" in diagnosis.remedy for diagnosis in diagnoses)
