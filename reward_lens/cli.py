"""The `reward-lens` command: parse, call the library, print. Heavy imports wait until needed."""

import json
import runpy
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import reward_lens
from reward_lens.errors import InputError, VerificationError

POLL_SECONDS = 0.25

app = typer.Typer(
    help="Measure what a reward taught. Exit status: 0 fine, 1 a check failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecordPath = Annotated[Path, typer.Argument(metavar="PATH", help="A record, or its run's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Page = Annotated[Path, typer.Option("--output", "-o", help="The page to write.")]
FeatureFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE.py", help="Run this file and add the dict `features` it defines."),
]
Branch = Annotated[
    int | None, typer.Option(metavar="N", help="Analyse a branch that a resume abandoned.")
]
Source = Annotated[Path, typer.Argument(help="A file, or a folder of them.")]
SourceFormat = Annotated[
    str, typer.Option(help="trl, verl, verifiers, traces, nemo-rl, ms-swift, atropos or table.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=NAME",
        help="Repeatable. Roles: text, prompt, group, step, total, reward, advantage, tokens, "
        "truncated. NAME may be a dotted path, or nothing if no column has that role.",
    ),
]
EnvOption = Annotated[
    str | None,
    typer.Option(
        metavar="ID|FILE.py",
        help="A registered id, or a file that defines make_env(). By default the record's own id.",
    ),
]


@app.command()
def demo(
    output: Annotated[Path, typer.Option(help="Where the run and its report go.")] = Path(
        "runs/demo"
    ),
) -> None:
    """Train a small model against a flawed reward, and find the flaw."""
    _require("trl", "trl")
    from reward_lens.demo import train

    record = train(output)
    print()
    report(record.path, record.path.with_suffix(".html"))


@app.command()
def verify(
    path: RecordPath,
    head: Annotated[str | None, typer.Option(help="A head that training printed.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="A checkpoint of the run.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a record against its ledger."""
    result = reward_lens.open_record(path).verify(head, checkpoint)
    _show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def reconcile(
    path: RecordPath, features: FeatureFile = None, branch: Branch = None, as_json: AsJson = False
) -> None:
    """Say what was selected, how far it moved, and whether the two add up."""
    record = reward_lens.open_record(path, branch)
    result = reward_lens.measure.reconcile(record, _load_features(features))
    _show(result, as_json)
    raise typer.Exit(1 if result.verdict == "unmodelled" else 0)


@app.command()
def report(
    path: RecordPath,
    output: Page = Path("report.html"),
    features: FeatureFile = None,
    branch: Branch = None,
    encoder: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A sentence-transformers model, to go by meaning too."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print what the reward is teaching, and write it as one HTML page."""
    record = reward_lens.open_record(path, branch)
    result = reward_lens.write_report(record, output, _load_features(features), encoder=encoder)
    _show(result, as_json)
    _tell(f"Wrote {output}")
    raise typer.Exit(1 if result.reconciliation.verdict == "unmodelled" else 0)


@app.command("import")
def import_(
    source: Source,
    path: Annotated[Path, typer.Argument(help="A new folder for the record.")],
    format: SourceFormat = "auto",
    column: Columns = None,
    as_json: AsJson = False,
) -> None:
    """Make a record from a past run's files."""
    _show_notes(reward_lens.import_run(source, path, format, _roles(column)), as_json)


@app.command()
def watch(
    source: Source,
    path: Annotated[
        Path | None, typer.Argument(help="The record's folder. By default _watch, in SOURCE.")
    ] = None,
    format: SourceFormat = "auto",
    column: Columns = None,
    idle: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Stop once no file has changed for so long."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Follow the files of a run in progress: record its steps, and warn. Ctrl-C stops it."""
    from reward_lens.importers.follow import default_path, following
    from reward_lens.result import bullets

    def warn(alert: Any) -> None:
        facts = {name: getattr(alert, name) for name in ("kind", "step", "headline", "message")}
        told = bullets([f"Step {alert.step}: {alert.message}"], "")
        print(json.dumps(facts) if as_json else told, flush=True)

    source = source.expanduser()
    path = (path or default_path(source)).expanduser()
    with following(source, path, warn, format, _roles(column)) as follower, _stopping() as asked:
        awaited = "" if source.exists() else ", which does not exist yet"
        _tell(f"Watching {source}{awaited}. The record is {path}.")
        follower.poll()
        while not asked and (idle is None or follower.quiet < idle):
            time.sleep(POLL_SECONDS)
            follower.poll()
        follower.finish()
    if not follower.steps:
        raise InputError(f"No whole step appeared in {source}, so nothing was recorded.")
    _show_notes(reward_lens.open_record(path), as_json)


@app.command()
def replay(
    path: RecordPath,
    env: EnvOption = None,
    checkpoint: Annotated[Path | None, typer.Option(help="A saved SB3 model of the run.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a control record's environment again, and compare every value."""
    _require("gymnasium", "sb3")
    result = reward_lens.replay(path, _load_env(env), checkpoint)
    _show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def rules(
    models: Annotated[list[Path], typer.Argument(help="Saved PPO, A2C or DQN models.")],
    record: Annotated[
        list[Path] | None, typer.Option(help="Repeatable: each model's training record, in order.")
    ] = None,
    normalizer: Annotated[
        list[Path] | None, typer.Option(help="Repeatable: each model's VecNormalize, in order.")
    ] = None,
    env: EnvOption = None,
    cells: Annotated[int, typer.Option(help="The most conditions to tell apart.")] = 32,
    save: Annotated[Path | None, typer.Option(help="Write the fused policy as JSON.")] = None,
    output: Page = Path("rules.html"),
    as_json: AsJson = False,
) -> None:
    """Fuse saved models into rules, and audit the result. Loading a model runs its pickles."""
    _require("stable_baselines3", "sb3")
    from reward_lens.envs.sb3.loading import load_all
    from reward_lens.report.page import require_replaceable
    from reward_lens.rules.policy.fused import require_unused

    if not (env or record):
        raise InputError("Name the environment with --env, or give each model's --record.")
    require_replaceable(output)
    if save:
        require_unused(save)
    loaded = load_all(models, normalizer or [])
    result = reward_lens.rules.audit(loaded, _load_env(env), record or (), cells=cells)
    _show(result, as_json)
    reward_lens.write_rule_report(result, output)
    _tell(f"Wrote {output}")
    if save:
        result.policy.save(save)
    raise typer.Exit(int(any(verdict.state == "fail" for verdict in result.verdicts.values())))


@app.command()
def study(
    output: Annotated[Path | None, typer.Option(help="By default runs/study.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A small version, as a check.")] = False,
    jobs: Annotated[int, typer.Option(help="Workers. -1 is one for each core.")] = -1,
    as_json: AsJson = False,
) -> None:
    """Run the whole rule study. Run it again to go on after an interruption."""
    _require("gymnasium", "sb3")
    from reward_lens.study import run

    output = output or Path("runs/study-quick" if quick else "runs/study")
    result = run(output, quick, jobs)
    _show(result, as_json)
    _tell(f"Wrote tables.md, figure.png and results.json in {output}")
    raise typer.Exit(0 if result.is_sound else 1)


def _require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise InputError(f'This needs {module}. In the checkout, run: pip install ".[{extra}]"')


def _roles(pairs: list[str] | None) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for pair in pairs or ():
        role, equals, name = pair.partition("=")
        if not equals:
            raise InputError(f"--column takes ROLE=NAME, such as text=answer, not {pair!r}.")
        columns.setdefault(role, []).append(name)
    return columns


@contextmanager
def _stopping() -> Iterator[list[int]]:
    """Collects a first Ctrl-C or SIGTERM, so that the work can end between steps."""
    asked: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        asked.append(number)
        restore()

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        restore()


def _load_features(file: Path | None) -> Any:
    example = 'features = {"hedges": lambda r: r.text.count("perhaps")}'
    return file and _defined_in(file, "features", example)


def _load_env(env: str | None) -> Any:
    if env is None or not env.endswith(".py"):
        return env
    return _defined_in(Path(env), "make_env", "def make_env(): return MyEnv()")


def _defined_in(file: Path, name: str, example: str) -> Any:
    sys.path.append(str(file.absolute().parent))  # so that it can import its neighbours
    try:
        value = runpy.run_path(str(file)).get(name)
    except Exception as error:
        raise InputError(f"Cannot run {file}: {type(error).__name__}: {error}") from error
    if value is None:
        raise InputError(f"{file} defines no `{name}`. Add a line such as {example}")
    return value


def _show(result: Any, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)


def _show_notes(record: Any, as_json: bool) -> None:
    from reward_lens.result import bullets

    facts = {"path": str(record.path), "head": record.head, "notes": record.notes}
    print(json.dumps(facts) if as_json else bullets([*record.notes, f"Head: {record.head}"]))


def _tell(message: object) -> None:
    from reward_lens.result import printable

    print(printable(message), file=sys.stderr)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (InputError, VerificationError) as error:
        _tell(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        _tell("Error: the input does not fit in memory. Use a larger machine, or split the input.")
        sys.exit(2)
