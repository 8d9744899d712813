"""The options and the printing that the commands share."""

import json
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from reward_lens.errors import InputError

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
Encoder = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="A sentence-transformers model, to go by meaning too."),
]
IntendedOption = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", help="Repeatable: a phrase, reward or kind that is as you meant."),
]


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise InputError(f'This needs {module}. In the checkout, run: pip install ".[{extra}]"')


def load_features(file: Path | None) -> Any:
    example = 'features = {"hedges": lambda r: r.text.count("perhaps")}'
    return file and defined_in(file, "features", example)


def defined_in(file: Path, name: str, example: str) -> Any:
    sys.path.append(str(file.absolute().parent))  # so that it can import its neighbours
    try:
        value = runpy.run_path(str(file)).get(name)
    except Exception as error:
        raise InputError(f"Cannot run {file}: {type(error).__name__}: {error}") from error
    if value is None:
        raise InputError(f"{file} defines no `{name}`. Add a line such as {example}")
    return value


def show(result: Any, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)


def tell(message: object) -> None:
    from reward_lens.result import printable

    print(printable(message), file=sys.stderr)
