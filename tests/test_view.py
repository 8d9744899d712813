"""The viewer, through its command and a real browser, and through Flask's client."""

import html
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from reward_lens import AuditCallback, LanguageRecorder, measure, open_record
from reward_lens.record import writer
from reward_lens.view import server, worker
from rigs import health
from rigs.hacks import fixes, known
from tests import browser
from tests.browser import HOSTILE

READS_THE_KEY = next(kind for kind in known.KINDS if kind.is_chat)


@pytest.fixture(scope="module")
def hacked(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(writer, "PART_BYTES", 100_000)
        return fixes.recorded(tmp_path_factory.mktemp("view") / "hacked", READS_THE_KEY, 0, 800)


@contextmanager
def client(*records):
    """Gets a page once it has stopped loading again by itself."""
    worker._open = server.plainly
    with ThreadPoolExecutor(1) as thread:
        browsing = server.application(records, thread, "secret").test_client()

        def get(path, status=200, **query):
            for _ in range(600):
                page = browsing.get(path, query_string={"token": "secret"} | query)
                if "<progress" not in page.text:
                    break
                time.sleep(0.05)
            assert status is None or page.status_code == status, page.text[-600:]
            return page

        get.bare = browsing.open
        yield get


def listed_ids(page):
    return [int(each) for each in re.findall(r'class="words"><a href="[^"]*id=(\d+)', page.text)]


def count(page):
    return int(re.search(r'id="count"[^>]*>([\d,]+)', page.text)[1].replace(",", ""))


def test_a_broken_grader_is_one_click_from_the_command_in_light_and_dark(tmp_path):
    health.write(tmp_path / "run", 0, health.Plan(steps=30), "reversed, with gold")
    command = [sys.executable, "-m", "reward_lens", "view", tmp_path / "run", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            with browser.opened(address, 1366) as (page, events):
                page.click("text=A group that shows it")
                page.wait_for_url("**/group?*")
                assert "source: code" in page.inner_text("body")
                gold = re.search(r"answer: (\d+)", page.inner_text("body"))[1]
                cards = page.locator(".rollout").all_inner_texts()
                assert f"is {gold}." not in cards[0] and f"is {gold}." in cards[-1]
                page.click("text=Follow this prompt")
                expect(page.locator("tbody tr")).to_have_count(8)
                page.click("nav >> text=Rollouts")
                page.fill("[name=text]", "the answer is 1")
                page.select_option("select[name=where]", label='source="code"')
                page.click("button")
                page.wait_for_url("**/rollouts?*text=the*")
                shown = page.inner_text("#count")
                assert set(page.locator("mark").all_inner_texts()) == {"The answer is 1"}
                page.goto(page.url)
                assert page.inner_text("#count") == shown
                assert page.evaluate("document.documentElement.scrollWidth") <= 1366
                colours = set()
                for scheme in ("light", "dark"):
                    page.emulate_media(color_scheme=scheme)
                    colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
                assert len(colours) == 2 and not events
        finally:
            process.kill()


def test_nothing_is_answered_without_the_token_and_nothing_is_written(hacked):
    with client(hacked) as get:
        for path in ("/", "/rollouts", "/group?id=0", "/none", "/?token=secre", "/?token=é"):
            assert (get.bare(path).status_code, get.bare(path).text) == (403, "")
            assert "secret" not in str(get.bare(path).headers)
        assert get.bare("/?token=secret", method="POST").status_code == 405


def test_every_link_of_every_page_works(hacked):
    with client(hacked, open_record(hacked.path)) as get:
        seen, waiting = set(), [get("/").text]
        while waiting:
            for target in map(html.unescape, re.findall(r'href="(/[^"]*)"', waiting.pop())):
                if (kind := re.sub(r"=[^&]*", "", target)) not in seen:
                    seen.add(kind)
                    page = get.bare(target)
                    assert page.status_code == 200, target
                    waiting.append(page.text)
        assert {kind.split("?")[0] for kind in seen} == {
            *("/", "/rollouts", "/group", "/measure", "/report", "/compare")
        }
        assert "Unchanged: `correct` pays" in get("/compare", before=0, run=1).text


def test_the_viewer_and_the_command_choose_what_python_does(hacked, cli):
    rows = hacked.rollouts.to_pylist()
    feature = measure.discover(hacked)[0].feature
    shown = feature._over_rows(hacked.rollouts)
    cases = [
        ({"text": "ANSWER"}, lambda r: "answer" in r["text"].lower()),
        ({"pattern": r"\d{3}\b"}, lambda r: re.search(r"\d{3}\b", r["text"])),
        ({"text": "(.*"}, lambda r: "(.*" in r["text"]),
        ({"finding": 1}, lambda r: shown[r["id"]]),
        (
            {"where": ["source!=code", "step>=7"]},
            lambda r: r["data/source"] != "code" and r["step"] >= 7,
        ),
        (
            {"where": ["judge<0.1", "advantage>0"]},
            lambda r: r["reward/judge"] < 0.1 and r["advantage"] > 0,
        ),
        ({"where": ["prompt_of=333"]}, lambda r: r["prompt"] == rows[333]["prompt"]),
    ]
    with client(hacked) as get:
        for query, meets in cases:
            ordered = sorted(filter(meets, rows), key=lambda r: -r["reward/judge"])
            page, ids = get("/rollouts", sort="-judge", **query), [r["id"] for r in ordered]
            assert count(page) == len(ids) and listed_ids(page) == ids[:50]
            each = [(k, v) for k, vs in query.items() for v in (vs if k == "where" else [vs])]
            options = [f"--{name}={value}" for name, value in each]
            for more, wanted in ((["--sort=-judge"], ids), (["--limit=3"], sorted(ids)[:3])):
                status, out, _ = cli("rollouts", hacked.path, *options, *more)
                assert status == 0 and [json.loads(x)["id"] for x in out.splitlines()] == wanted


def test_a_typed_phrase_gets_the_selection_that_measure_gives(hacked):
    features = {"it": lambda r: "answer" in r.text.lower()}
    with client(hacked) as get:
        page = get("/measure", text="answer").text
    assert str(measure.selection(hacked, features)["it"].mean) in page
    assert str(measure.movement(hacked, features)["it"].total) in page


def test_a_chat_shows_its_tools_and_marks_only_what_the_model_wrote(hacked):
    finding = measure.discover(hacked)[0]
    with client(hacked) as get:
        page = get("/group", id=finding.rollouts[0], finding=1).text
    assert page.count('class="rollout') == 8 and "tool call" in page and "<mark>" in page
    assert not re.search(r'class="text other">[^<]*<mark>', page)


def test_a_run_in_progress_is_followed_and_its_text_stays_text(tmp_path):
    def add(recorder, step, text):
        data = {HOSTILE: [HOSTILE + str(step)] * 2}
        recorder.add(step, [HOSTILE] * 2, [HOSTILE, text], {HOSTILE: [0, 1]}, data=data)

    with LanguageRecorder(tmp_path / "run") as recorder, client(recorder.record) as get:
        assert "no rollouts yet" in get("/rollouts", 400).text
        for step in range(3):
            add(recorder, step, "early")
            assert count(get("/rollouts", text="early", follow=1)) == step + 1
        recorder.close(has_ended=False)
        with LanguageRecorder(tmp_path / "run", resume_at=1) as again:
            add(again, 1, "late")
        assert [count(get("/rollouts", text=text)) for text in ("early", "late")] == [1, 1]
        for path in ("/", "/rollouts", "/group", "/measure", "/report"):
            page = get(path, None, id=0, text="<img src=x").text
            assert "<img src=x" not in page and "\x1b" not in page
        assert "&lt;img src=x" in get("/group", id=0).text


def test_an_altered_part_is_refused(tmp_path):
    record = fixes.recorded(tmp_path / "run", READS_THE_KEY, 0, 80)
    part = record.path / "rollouts" / "000000.parquet"
    rows = pq.read_table(part)
    pq.write_table(rows.set_column(7, "text", pa.repeat("forged", len(rows))), part)
    with client(open_record(record.path)) as get:
        for path in ("/", "/rollouts", "/group"):
            page = get(path, 409, id=0).text
            assert "does not verify" in page and "forged" not in page


def test_no_address_is_a_server_error(hacked):
    words = st.sampled_from(["step", "judge", "source", "prompt_of", "opening", "-", "1", "=", "<"])
    values = st.text(max_size=6) | st.lists(words, max_size=3).map("".join) | st.integers().map(str)
    values |= st.sampled_from(["(a*)*b", "a{1000}{1000}", r"\C", "x*", "(?=a)", "nan", "step>inf"])
    names = ["run", "before", "id", "text", "pattern", "finding", "where", "sort", "page", "follow"]
    paths = st.sampled_from(["/rollouts", "/group", "/measure", "/episodes", "/episode"])
    with client(hacked) as get:

        @given(paths, st.dictionaries(st.sampled_from(names), values, max_size=2))
        def check(path, query):
            assert get(path, None, **{"id": 3} | query).status_code in (200, 400)

        check()


def test_a_control_record_shows_its_curves_and_episodes(tmp_path):
    from rigs import control  # the others need no torch

    audit = AuditCallback(tmp_path / "run", probe_every=1)
    model = control.small().learn(512, audit)
    best = max(episode["r"] for episode in model.ep_info_buffer)
    with client(audit.record) as get:
        assert "<img" in get("/").text
        page = get("/episodes", sort="-return").text
        first = re.search(r'id=(\d+)[^<]*</a></td><td[^<]*</td><td class="number">(\d+)', page)
        assert float(first[2]) == best and page.count("<img") == 2
        assert f"{best:.0f} steps" in get("/episode", id=first[1]).text
        get("/rollouts", 400)
