"""The `reward-lens` command: parse, call the library, print. Heavy imports wait until needed."""

import json
import sys
from typing import NoReturn

import typer

from reward_lens.cli import analysis, browsing, control, logs
from reward_lens.cli.shared import tell
from reward_lens.errors import InputError, VerificationError

app = typer.Typer(
    help="Measure what a reward taught. Exit status: 0 fine, 1 a check failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    analysis.demo,
    analysis.report,
    browsing.view,
    browsing.rollouts,
    analysis.what_if,
    analysis.compare,
    analysis.reconcile,
    analysis.verify,
    logs.import_,
    logs.watch,
    control.replay,
    control.rules,
    control.study,
):
    app.command(command.__name__.strip("_").replace("_", "-"))(command)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(app(standalone_mode="--json" not in sys.argv) or 0)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except (InputError, VerificationError) as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except MemoryError:
        _fail("the input does not fit in memory. Use a larger machine, or split the input.", 2)


def _fail(message: str, status: int) -> NoReturn:
    tell(f"Error: {message}")
    if "--json" in sys.argv:
        print(json.dumps({"error": message, "status": status}))
    sys.exit(status)
