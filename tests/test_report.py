from functools import partial

import numpy as np
import pytest
from transformers import TrainerCallback

from reward_lens import InputError, demo, write_report
from rigs import simulate
from tests import browser
from tests.acceptance import FIXTURES
from tests.browser import HOSTILE


@pytest.mark.parametrize("width", [1100, 390])
def test_the_page_works_offline_with_findings_first(tmp_path, width):
    write_report(FIXTURES / "distilgpt2-hacked", tmp_path / "report.html")
    with browser.opened(tmp_path / "report.html", width) as (page, events):
        sections = page.eval_on_selector_all("section", "all => all.map(s => s.id)")
        assert sections[:6] == ["findings", "heat-map", "curves", "budget", "lande", "examples"]
        assert sections[-1] == "ledger"
        assert page.inner_text("#findings h3").endswith('more for answers that say "really".')
        widths = page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
        assert len(widths) > 15 and min(widths) > 0
        page.locator("#findings summary").first.click()
        assert page.locator("#findings .rollout:visible").count() == 8
        assert "really" in page.locator("#findings mark").first.inner_text()
        assert "judge" in page.inner_text("#credit")
        closed = page.locator("#budget details:not([open])").first.element_handle()
        closed.query_selector("summary").click()
        assert closed.query_selector("img").is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not events


def test_users_text_stays_text_in_the_page_and_the_terminal(cli, tmp_path):
    rng = np.random.default_rng(0)
    holds = rng.random(800) < 0.3
    texts = [
        f"{HOSTILE} {text} {'indeed' if h else ''}"
        for text, h in zip(simulate.sentences(rng, rng.integers(2, 9, 800)), holds, strict=True)
    ]
    scores = holds + rng.normal(0, 0.3, 800)
    scores[:8] = 0
    prompts = [HOSTILE + str(row // 4) for row in range(800)]
    record = simulate.write(tmp_path / "record", texts, {HOSTILE: scores}, prompt=prompts)
    (tmp_path / "mine.py").write_text(f"features = {{{HOSTILE!r}: lambda r: 'indeed' in r.text}}")
    options = ("--features", tmp_path / "mine.py")
    status, out, _ = cli("report", record.path, "-o", tmp_path / "report.html", *options)
    out += cli("reconcile", record.path, *options)[1]
    assert status == 0 and "\x1b" not in out and "\x07" not in out
    assert "\\x1b[2J" in out and "[bold red]x[/]" in out
    with browser.opened(tmp_path / "report.html") as (page, events):
        for section in ("findings", "heat-map", "curves", "examples", "tied"):
            assert "</script><img src=x onerror=alert(1)>" in page.inner_text(f"#{section}")
        assert page.locator("script, img[src=x]").count() == 0 and not events


def test_a_run_in_progress_can_be_reported(train, tmp_path):
    counts = []

    class Report(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (1, 2, 5):
                counts.append(write_report(tmp_path / "run", tmp_path / "now.html").updates)

    train(Report(), max_steps=6)
    assert counts == [1, 2, 5] and "had not ended" in (tmp_path / "now.html").read_text()


def test_a_report_overwrites_only_an_earlier_report(tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(InputError, match="not an earlier report"):
        write_report(FIXTURES / "reference-12", tmp_path / "notes.html")
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_the_demo_names_the_flaw(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "train", partial(demo.train, steps=20))  # the tutorial runs them all
    status, out, _ = cli("demo", "--output", tmp_path)
    assert status == 0 and out.count('`judge` pays 1.5 more for answers that say "certainly".') >= 2
    assert (tmp_path / "_audit.html").exists()
