"""The commands for control runs and rules."""

from pathlib import Path
from typing import Annotated, Any

import typer

import reward_lens
from reward_lens.cli.shared import AsJson, Page, RecordPath, defined_in, require, show, tell
from reward_lens.errors import InputError

EnvOption = Annotated[
    str | None,
    typer.Option(
        metavar="ID|FILE.py",
        help="A registered id, or a file that defines make_env(). By default the record's own id.",
    ),
]


def replay(
    path: RecordPath,
    env: EnvOption = None,
    checkpoint: Annotated[Path | None, typer.Option(help="A saved SB3 model of the run.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a control record's environment again, and compare every value."""
    require("gymnasium", "sb3")
    result = reward_lens.replay(path, _load_env(env), checkpoint)
    show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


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
    require("stable_baselines3", "sb3")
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
    show(result, as_json)
    reward_lens.write_rule_report(result, output)
    tell(f"Wrote {output}")
    if save:
        result.policy.save(save)
    raise typer.Exit(int(any(verdict.state == "fail" for verdict in result.verdicts.values())))


def study(
    output: Annotated[Path | None, typer.Option(help="By default runs/study.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A small version, as a check.")] = False,
    jobs: Annotated[int, typer.Option(help="Workers. -1 is one for each core.")] = -1,
    as_json: AsJson = False,
) -> None:
    """Run the whole rule study. Run it again to go on after an interruption."""
    require("gymnasium", "sb3")
    from reward_lens.study import run

    output = output or Path("runs/study-quick" if quick else "runs/study")
    result = run(output, quick, jobs)
    show(result, as_json)
    tell(f"Wrote tables.md, figure.png and results.json in {output}")
    raise typer.Exit(0 if result.is_sound else 1)


def _load_env(env: str | None) -> Any:
    if env is None or not env.endswith(".py"):
        return env
    return defined_in(Path(env), "make_env", "def make_env(): return MyEnv()")
