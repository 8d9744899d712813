"""Credentials are made up here, and assembled from parts so that no scanner reports this file."""

import json
import random
import string
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward_lens import InputError, import_run, open_record, write_report
from reward_lens.record.redaction import redact
from rigs import ordinary, simulate

RNG = random.Random(0)


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(RNG.choices(alphabet, k=length))


PREFIXED = ["hf_", "ghp_", "sk-", "sk-ant-api03-", "sk_live_", "glpat-", "AIza", "xoxb-", "npm_"]
PEM = "-----BEGIN RSA PRIVATE" + " KEY-----\n"
# Each is a text with a place for its secret, and the secret.
CASES = [
    *(("{}", prefix + noise(36)) for prefix in PREFIXED),
    ("{}", "AKIA" + noise(16, string.ascii_uppercase + "234567")),
    ("{}", f"eyJ{noise(17)}.eyJ{noise(40)}.{noise(43)}"),
    (PEM + "{}\n-----END RSA PRIVATE KEY-----", noise(64)),
    (PEM + noise(64) + "\n{}", noise(64)),
    ("postgres://app:{}@db.example/main", "hunter2"),
    ("redis://:{}@cache.example:6379", "p@ss!word"),
    ("curl -H 'Authorization: Bearer {}'", noise(32)),
    ("Authorization: Basic {}", noise(26) + "=="),
    ("AWS_SECRET_ACCESS_KEY={}", noise(20) + "/+" + noise(18)),
    ('{{"password": "{}"}}', "Tr0ub4dor"),
    ("api_key = '{}'", noise(32, "0123456789abcdef")),
    ("https://api.example/v1?token={}&page=2", noise(24)),
    ("aws_secret_access_key = {}", noise(40)),
    ('os.environ["WANDB_API_KEY"] = "{}"', noise(40, "0123456789abcdef")),
    ('api_key: str = "{}"', noise(24)),
    ("'password' => '{}'", "$9fK2m(Qx8&LpZ"),
    ("**API key:** {}", noise(24)),
    ("DB_PASS={}", "S3cretPass"),
    ("\x1b[32m{}", "ghp_" + noise(36)),
    (f"  1\t{PEM}  2\t{{}}\n  3\t-----END RSA PRIVATE KEY-----", noise(64)),
    ("curl -u admin:{} localhost", noise(14)),
    ("login --password {}", "c0rrect-H0rse"),
]
PROSE = st.text(string.ascii_letters + string.digits + " \n.,:=é漢'\"\\", max_size=40)


def imported(folder, rows):
    lines = (json.dumps({"step": 0, "reward": i % 2} | row) for i, row in enumerate(rows))
    (folder / "log.jsonl").write_text("\n".join(lines))
    return import_run(folder / "log.jsonl", folder / "record")


@given(st.sampled_from(CASES), PROSE, PROSE)
def test_a_credential_goes_and_the_text_around_it_stays(case, before, after):
    before, after = f"{before}\n", f" ({after}"
    safe = redact(before + case[0].format(case[1]) + after)
    assert case[1] not in safe and safe.startswith(before) and safe.endswith(after)
    assert redact(safe) == safe


@pytest.mark.parametrize(("template", "secret"), CASES, ids=range(len(CASES)))
def test_no_cell_of_an_import_keeps_a_credential(tmp_path, template, secret):
    text = template.format(secret)
    call = {"function": {"name": "run", "arguments": json.dumps({"command": f"x\n{text}"})}}
    places = [
        {"completion": text},
        {"note": text},
        {"prompt": [{"role": "system", "content": f"Use\n{text}"}]},
        {"completion": [{"role": "tool", "content": text}, {"role": "assistant", "content": "ok"}]},
        {"completion": [{"role": "assistant", "tool_calls": [call]}]},
    ]
    rows = [{"prompt": "q", "completion": "a"} | place for place in places for _ in range(2)]
    stored = imported(tmp_path, rows).table("rollouts").to_pylist()
    assert all("<REDACTED>" in str(row) and secret not in str(row) for row in stored)


def test_a_column_named_for_a_credential_is_taken_from_its_whole_row(tmp_path):
    kept = {"answer_key": "B", "secret": "apple", "task_key": noise(32), "has_password": True}
    row = {"prompt": "Use blue-heron-41.", "completion": "ok", "password": "letmein"} | kept
    record = imported(tmp_path, [row | {"api_key": "blue-heron-41"}] * 2)
    stored = record.table("rollouts").to_pylist()[0]
    assert stored["prompt"] == "Use <REDACTED>."
    assert json.loads(stored["data"]) == kept | dict.fromkeys(("api_key", "password"), "<REDACTED>")


def test_the_environments_credentials_go_and_its_other_values_stay(monkeypatch):
    settings = {
        "DB_PASSWORD": 'wé "said" so',
        "ANSWER_KEY": "final_answer",
        "EOS_TOKEN": "<|end|>1",
    }
    for name, value in (settings | {"PG_PASSWORD": "postgres"}).items():
        monkeypatch.setenv(name, value)
    assert redact('wé "said" so: final_answer <|end|>1 postgres').startswith("<REDACTED>: final_")
    assert redact("final_answer <|end|>1 postgres") == "final_answer <|end|>1 postgres"


def test_an_error_does_not_quote_a_credential(tmp_path):
    with pytest.raises(InputError, match=r"<REDACTED>.* is not a number"):
        imported(tmp_path, [{"prompt": "q", "completion": "a", "reward": CASES[0][1]}] * 2)


def test_ordinary_code_and_maths_come_through():
    code = ordinary.source_of(Path(sysconfig.get_path("stdlib")))[:10_000_000]
    for text in (code, ordinary.maths(4_000_000)):
        pieces = ordinary.completions(text, 2000)
        assert sum(redact(piece) != piece for piece in pieces) < len(pieces) / 1000


@pytest.mark.parametrize(
    "text",
    [
        'if line.startswith("-----BEGIN RSA PRIVATE KEY-----"):\n    return parse(line)',
        'f"postgres://{user}:{password}@{host}", "mysql://user:password@localhost/db"',
        "token = self.tokens[i + 1]; connect(password=settings.DB2_PASSWORD.value)",
        'api_key="YOUR_API_KEY", headers={"Authorization": f"Bearer {token}"}',
        "a risk-adjusted-return-on-capital-2024, .sk-estimator-doc-link-fitted, hf_hub_download",
        "def f(token: Uint8Array, privateKey: Ed25519PrivateKey): g(password=sha256Hash)",
        "The secret: 3x^2+2x+1, private_key=k1*G+k2*H and max_token=4096*batch",
        "http://localhost:3000?email=a@b.example",
        "sorted(rows, key=itemgetter(0)); password: SecretStr; token=base64.b64encode(x)",
    ],
)
def test_what_only_resembles_a_credential_stays(text):
    assert redact(text) == text


def test_what_is_shown_from_an_older_record_is_redacted(tmp_path, monkeypatch):
    secret, rng = CASES[4][1], random.Random(0)
    rows = [
        {"prompt": f"q{i // 4}", "completion": rng.choice([f"{secret} indeed", "it is so"])}
        for i in range(800)
    ]
    lengths = np.random.default_rng(0)
    for row in rows:
        row["reward"] = (secret in row["completion"]) + rng.random()
        row["completion"] += " " + simulate.sentences(lengths, lengths.integers(5, 40, 1))[0]
    monkeypatch.setattr("reward_lens.record.writer.redact_rollouts", lambda rows: rows)
    monkeypatch.setattr("reward_lens.record.folders.VERSION", 1)
    record = open_record(imported(tmp_path, rows).path)
    assert secret in str(record.table("rollouts")["text"].to_pylist()) and record.verify().ok
    result = write_report(record, tmp_path / "page.html")
    assert result.discovery and secret not in str(record.rollouts.to_pylist())
    shown = f"{result} {result.to_dict()} {(tmp_path / 'page.html').read_text()}"
    assert "<REDACTED> indeed" in shown and secret[8:].lower() not in shown.lower()
