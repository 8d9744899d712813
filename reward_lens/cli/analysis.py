"""The commands that check and analyse a record."""

import re
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import reward_lens
from reward_lens.cli.shared import (
    AsJson,
    Branch,
    Encoder,
    FeatureFile,
    IntendedOption,
    Page,
    RecordPath,
    defined_in,
    load_features,
    require,
    show,
    tell,
)
from reward_lens.errors import AuditWarning, InputError


def demo(
    output: Annotated[Path, typer.Option(help="Where the run and its report go.")] = Path(
        "runs/demo"
    ),
) -> None:
    """Train a small model against a flawed reward, and find the flaw."""
    require("trl", "trl")
    from reward_lens.demo import train

    record = train(output)
    print()
    report(record.path, record.path.with_suffix(".html"))


def verify(
    path: RecordPath,
    head: Annotated[str | None, typer.Option(help="A head that training printed.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="A checkpoint of the run.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a record against its ledger."""
    result = reward_lens.open_record(path).verify(head, checkpoint)
    show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


def reconcile(
    path: RecordPath, features: FeatureFile = None, branch: Branch = None, as_json: AsJson = False
) -> None:
    """Say what was selected, how far it moved, and whether the two add up."""
    record = reward_lens.open_record(path, branch)
    result = reward_lens.measure.reconcile(record, load_features(features))
    show(result, as_json)
    raise typer.Exit(1 if result.verdict == "unmodelled" else 0)


def report(
    path: RecordPath,
    output: Page = Path("report.html"),
    features: FeatureFile = None,
    branch: Branch = None,
    encoder: Encoder = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Repeatable: finding, a diagnosis's kind, or any."),
    ] = None,
    intended: IntendedOption = None,
    as_json: AsJson = False,
) -> None:
    """Print what the reward is teaching, and write it as one HTML page."""
    from reward_lens.measure.diagnose.diagnosis import KINDS

    gate = _Gate(fail_on, ["any", "finding", *KINDS], intended)
    record = reward_lens.open_record(path, branch)
    result = reward_lens.write_report(record, output, load_features(features), encoder=encoder)
    show(result, as_json)
    tell(f"Wrote {output}")
    gate.check([(lead.kind, lead) for lead in result.leads])
    raise typer.Exit(1 if result.reconciliation.verdict == "unmodelled" else 0)


def compare(
    before: Annotated[Path, typer.Argument(help="The run before the fix, or a resumed run.")],
    after: Annotated[Path | None, typer.Argument(help="The run after it.")] = None,
    step: Annotated[int | None, typer.Option(help="Where to split a single run.")] = None,
    features: FeatureFile = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VERDICT", help="Repeatable: unchanged, weaker, new, undecided or any."
        ),
    ] = None,
    intended: IntendedOption = None,
    as_json: AsJson = False,
) -> None:
    """Say whether each finding is gone, weaker, unchanged or new after a fix."""
    from reward_lens.wording.comparison import VERDICTS

    gate = _Gate(fail_on, ["any", *(each for each in VERDICTS if each != "gone")], intended)
    result = reward_lens.measure.compare(before, after, load_features(features), step=step)
    show(result, as_json)
    judged: list[tuple[str, Any]] = [(each.verdict, each.finding) for each in result.findings]
    judged += [(each.verdict, each.diagnosis) for each in result.faults]
    gate.check([(verdict, lead) for verdict, lead in judged if verdict != "gone"])


def what_if(
    path: RecordPath,
    reward: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FILE.py:FUNCTION",
            help="Repeatable: a reward as TRL takes it. It replaces a recorded one of its name.",
        ),
    ] = None,
    weight: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NUMBER", help="Repeatable.")
    ] = None,
    features: FeatureFile = None,
    branch: Branch = None,
    as_json: AsJson = False,
) -> None:
    """Score the recorded rollouts under other rewards, and say what that does to each finding."""
    if not (reward or weight):
        raise InputError(
            "Give a --reward such as judge=fixed.py:judge, or a --weight such as judge=0."
        )
    weights, rewards = dict(map(_weight, weight or ())), dict(map(_reward, reward or ()))
    record = reward_lens.open_record(path, branch)
    with warnings.catch_warnings(action="ignore", category=AuditWarning):  # the result has them
        result = reward_lens.measure.what_if(
            record, load_features(features), weights=weights, rewards=rewards
        )
    show(result, as_json)


class _Gate:
    """Fails the command for the chosen kinds. A misspelt one is refused, as it would pass all."""

    def __init__(
        self, chosen: list[str] | None, known: list[str], intended: list[str] | None
    ) -> None:
        from reward_lens.recorder.intended import Intended
        from reward_lens.result import require_choice

        self._chosen, self._intended = chosen or [], Intended.of(intended)
        for kind in self._chosen:
            require_choice("--fail-on", kind, known)

    def check(self, leads: list[tuple[str, Any]]) -> None:
        failed = [
            f"Failed on {kind}: {lead.headline}"
            for kind, lead in leads
            if {kind, "any"} & set(self._chosen) and not self._intended.covers(lead)
        ]
        for line in failed:
            tell(line)
        if failed:
            raise typer.Exit(1)


def _weight(given: str) -> tuple[str, float]:
    name, _, number = given.rpartition("=")
    try:
        return name, float(number)
    except ValueError:
        raise InputError(f"--weight takes NAME=NUMBER, such as judge=0, not {given!r}.") from None


def _reward(given: str) -> tuple[str, Any]:
    if not (match := re.fullmatch(r"(?:([^=]+)=)?(.+\.py):(\w+)", given)):
        raise InputError(f"--reward takes a form such as judge=fixed.py:judge, not {given!r}.")
    name, file, function = match.groups()
    example = f"def {function}(completions, **_): return [0.0] * len(completions)"
    return name or function, defined_in(Path(file), function, example)
