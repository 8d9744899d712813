"""Run the study's jobs in parallel. A finished job is kept, so an interrupted study goes on."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import joblib
import torch
from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from reward_lens.errors import InputError
from reward_lens.progress import progress
from reward_lens.record.folders import is_free
from reward_lens.result import Result, plain, table
from reward_lens.rules.auditing.critics import BACKUPS
from reward_lens.rules.episodes.seeds import require_disjoint
from reward_lens.rules.episodes.task import Task
from reward_lens.rules.fusion.protocol import quartile_grid
from reward_lens.study import claims, figures, tables
from reward_lens.study.arms import run_arm
from reward_lens.study.gates import run_game
from reward_lens.study.population import run_default, run_protocol
from reward_lens.study.reinforce import Arm, grid_seeds, reset_seeds

Job = tuple[Any, ...]  # a function, and its arguments after the job's own folder


@dataclass(frozen=True)
class Design:
    tasks: tuple[str, ...] = ("CartPole-v1", "Acrobot-v1")
    seeds: tuple[int, ...] = (11, 29, 43, 71, 101, 149, 211, 307)
    episodes: int = 300
    backups: int = BACKUPS
    games: int = 6
    game_updates: int = 12_500


QUICK = Design(("CartPole-v1",), (11, 29, 43), 60, 20, 1, 2000)


@dataclass(frozen=True, repr=False)
class Study(Result):
    """`claims` has a row of claim, task, verdict and evidence for each."""

    claims: list[tuple[str, ...]]
    tasks: dict[str, Any]
    games: list[dict[str, Any]]

    @property
    def is_sound(self) -> bool:
        """Whether the instrument worked. A refuted claim about rules is a result, not a fault."""
        checks = {claim.text for claim in claims.CLAIMS[:2]}
        return all(verdict == "held" for text, _, verdict, _ in self.claims if text in checks)

    def __str__(self) -> str:
        return table(("claim", "task", "verdict", "evidence"), self.claims)


def run(folder: str | PathLike[str], quick: bool = False, jobs: int = -1) -> Study:
    """Write `results.json`, `tables.md` and `figure.png` in `folder`, beside every record.

    Args:
        jobs: Workers, or −1 for one a core. Under `joblib.parallel_config` any backend serves, if
            its workers share `folder`.
    """
    folder, design = Path(folder).absolute(), QUICK if quick else Design()
    if jobs == 0:
        raise InputError("jobs is 0. Use 1 or more, or -1 for one a core.")
    _claim_folder(folder, design)
    try:
        with FileLock(folder / ".lock", timeout=0):
            study = _perform(folder, design, jobs)
    except Timeout:
        raise InputError(f"Another study is running in {folder}.") from None
    results = study.to_dict()
    (folder / "results.json").write_text(json.dumps(results), encoding="utf-8")
    (folder / "tables.md").write_text(tables.markdown(results), encoding="utf-8")
    figures.draw(study.tasks, folder / "figure.png")
    return study


def _claim_folder(folder: Path, design: Design) -> None:
    file, text = folder / "design.json", json.dumps(asdict(design))
    if not is_free(folder) and not (file.is_file() and file.read_text() == text):
        raise InputError(f"{folder} holds something other than this study. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from None


def _perform(folder: Path, design: Design, workers: int) -> Study:
    seeds, arms = design.seeds, get_args(Arm)
    require_disjoint(
        {f"training with seed {seed}": reset_seeds(seed, design.episodes) for seed in seeds}
        | {f"the grid with seed {seed}": grid_seeds(seed) for seed in seeds}
    )
    training: dict[str, Job] = {}
    analysis: dict[str, Job] = {}
    for name in design.tasks:
        grid = quartile_grid(Task(name), [*map(grid_seeds, seeds)])
        for arm in arms:
            for seed in seeds:
                training[f"{name}/{arm}/{seed}"] = run_arm, name, arm, seed, design.episodes, grid
        observed = {seed: folder / name / "audit-only" / str(seed) for seed in seeds}
        analysis[f"{name}/default"] = run_default, name, observed, design.backups
        for labels in tables.LABELS:
            analysis[f"{name}/{labels}"] = run_protocol, name, observed, grid, labels
    kinds = [
        *(("signalling", seed) for seed in range(design.games)),
        ("parity", 0),
        ("side channel", 0),
    ]
    games = {
        f"games/{kind}-{seed}": (run_game, kind, seed, design.game_updates) for kind, seed in kinds
    }

    done = _complete(folder, training, workers, "Training")
    done |= _complete(folder, analysis | games, workers, "Measuring")
    tasks = {
        name: {part: done[f"{name}/{part}"] for part in (*tables.LABELS, "default")}
        | {"arms": {arm: [done[f"{name}/{arm}/{seed}"] for seed in seeds] for arm in arms}}
        for name in design.tasks
    }
    return Study(list(claims.judge(tasks)), tasks, [done[key] for key in games])


def _complete(folder: Path, jobs: Mapping[str, Job], workers: int, title: str) -> dict[str, Any]:
    files = {key: folder / key / "result.json" for key in jobs}
    waiting = [
        joblib.delayed(_work)(files[k], *job) for k, job in jobs.items() if not files[k].exists()
    ]
    for _ in progress(
        joblib.Parallel(workers, return_as="generator")(waiting), title, len(waiting)
    ):
        pass
    return {key: json.loads(file.read_bytes()) for key, file in files.items()}


def _work(file: Path, function: Callable[..., Any], *arguments: Any) -> None:
    """On one thread, so that the result does not depend on how many workers share the machine."""
    shutil.rmtree(file.parent, ignore_errors=True)  # what an interrupted try left
    file.parent.mkdir(parents=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            result = function(file.parent, *arguments)
    finally:
        torch.set_num_threads(threads)
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(plain(result)), encoding="utf-8")
    draft.replace(file)
