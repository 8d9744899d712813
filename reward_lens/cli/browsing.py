"""The commands that show rollouts."""

import json
import signal
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import reward_lens
from reward_lens.cli.shared import (
    Branch,
    Encoder,
    FeatureFile,
    RecordPath,
    load_features,
    tell,
)


def view(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Records, or runs' folders.")
    ],
    port: Annotated[int, typer.Option(help="On 127.0.0.1. 0 picks a free one.")] = 8411,
    features: FeatureFile = None,
    encoder: Encoder = None,
) -> None:
    """Browse findings and rollouts in a web browser. Ctrl-C stops it."""
    from reward_lens.record.rollout import check_features
    from reward_lens.view.server import serving

    records = [reward_lens.open_record(path) for path in paths]
    check_features(load_features(features))
    with serving(records, port, partial(_analysis, features, encoder)) as (server, address):
        print(address, flush=True)
        tell("Open that address, and keep it to yourself. Ctrl-C stops the viewer.")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        server.serve_forever()


def rollouts(
    path: RecordPath,
    text: Annotated[str, typer.Option(help="A phrase that it has, in any case.")] = "",
    pattern: Annotated[str, typer.Option(help="A regular expression that it matches.")] = "",
    finding: Annotated[
        int | None, typer.Option(metavar="N", help="It shows discovery's N-th finding, from 1.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help="Repeatable: step>=10, judge<0.5, source=code."),
    ] = None,
    sort: Annotated[str, typer.Option(metavar="NAME", help="-NAME puts the highest first.")] = "",
    limit: Annotated[int | None, typer.Option(min=0, help="At most this many.")] = None,
    branch: Branch = None,
) -> None:
    """Print the rollouts that meet every filter, as JSON Lines."""
    from reward_lens.browse.query import Condition
    from reward_lens.browse.rollouts import matching, numbered
    from reward_lens.browse.search import Search
    from reward_lens.result import plain

    record = reward_lens.open_record(path, branch)
    search, conditions = Search.of(text, pattern), list(map(Condition.parsed, where or ()))
    if finding is not None:
        found = numbered(reward_lens.measure.discover(record), finding)
        search = search._replace(behaviour=found.feature)
    for rollout in matching(record, search, conditions, sort, limit):
        print(json.dumps(plain(rollout)))


def _analysis(features: Path | None, encoder: str | None, place: tuple[Path, int]) -> Any:
    """Called in the viewer's worker, since a file's functions cannot be sent there."""
    record = reward_lens.open_record(*place)
    return reward_lens.measure.Analysis(record, load_features(features), encoder=encoder)
