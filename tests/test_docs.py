"""Run every `python` and `sh` block of the README and the docs, and the example."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

from reward_lens import AuditCallback, measure
from reward_lens.rules.auditing import critics
from rigs import control, oracle

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def names(tmp_path, monkeypatch):
    """A folder like the checkout, and the names that a reader brings to a trainer."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "fixtures", "fixtures")
    return {
        "model": oracle.llama(),
        "tokenizer": oracle.tokenizer(),
        "rewards": [oracle.likes_a],
        "args": oracle.trainer(Path("out")).args,
        "dataset": Dataset.from_dict({"prompt": oracle.PROMPTS * 20}),
    }


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, names, cli, monkeypatch):
    monkeypatch.setattr(critics, "STEPS_A_BACKUP", 1)  # no example depends on their fit
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            status, _, error = cli(*shlex.split(line, comments=True)[1:])
            assert status == 0, error


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            text = re.sub("[?,]", "", target.read_text().lower())
            assert f"# {anchor.replace('-', ' ')}\n" in text


def test_the_format_pages_verifier_agrees_with_ours_and_can_fail(names):
    exec(blocks(ROOT / "docs" / "format.md")[0][1], names)
    audit = AuditCallback("control", probe_every=1)
    control.small().learn(512, audit)
    assert names["verify"](Path("control")) == audit.record.head
    part = Path("fixtures/reference-12/rollouts/000000.parquet")
    rows = pq.read_table(part)
    pq.write_table(rows.set_column(1, "step", pa.repeat(0, len(rows))), part)
    with pytest.raises(AssertionError, match="rollouts of step 1 differ"):
        names["verify"](Path("fixtures/reference-12"))


def test_the_pretrained_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["smollm.py", "2"])
    record = runpy.run_path(str(ROOT / "examples" / "smollm.py"))["audit"].record
    assert record.probes.num_rows == 1 and not record.notes


def test_the_plain_loops_flaw_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "own_loop.py"))
    top = measure.discover("runs/own-loop")[0]
    assert (top.phrase, top.reward) == ("truly", "judge")
