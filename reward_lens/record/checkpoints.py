"""Bind a trainer's checkpoint to the ledger, and check one against it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from blake3 import blake3

from reward_lens.errors import InputError
from reward_lens.record import folders, ledger
from reward_lens.record.schema import ANCHOR, LEDGER
from reward_lens.record.verification import check_head
from reward_lens.wording.notes import say

# Every engine names its weights differently, so all is bound but what is known to hold none.
# Users edit these files, or delete them to save space.
_NO_WEIGHTS = re.compile(
    r"(?!.*\.(safetensors|index\.json)$)"
    r"((optimizer|scheduler|rng_state|scaler|training_args|tokenizer).*|.*\.(json|jinja|md|py|txt))"
)
# A loader could prefer such a file to those that were bound.
_LOADABLE = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".ckpt", ".gguf")


def digests(checkpoint: Path) -> dict[str, str]:
    """Of each file in a saved checkpoint that may hold weights."""
    return {name: _digest(checkpoint / name) for name in _weight_files(checkpoint)}


def check(
    record: Path, entries: list[ledger.Entry], checkpoint: Path
) -> tuple[list[str], list[str]]:
    """The problems, and notes on what a pass does not cover."""
    head = _anchored_head(checkpoint)
    if problems := check_head(entries, head):
        beside = folders.runs_beside(record)
        owners = [run for run in beside if not check_head(ledger.read(run / LEDGER).entries, head)]
        return problems, [say("other_run", other=owner) for owner in owners]
    core = next(entry.core for entry in entries if entry.hash == head)
    bound, step, present = core.get("files"), core["step"], _weight_files(checkpoint)
    if not bound:
        return [say("nothing_bound", step=step, checkpoint=checkpoint)], []
    unbound = [name for name in present if name not in bound and name.endswith(_LOADABLE)]
    # An entry that is not complete lists the top folder's safetensors alone.
    added = [n for n in unbound if core.get("complete") or re.fullmatch(r"[^/]*\.safetensors", n)]
    differences = {
        "Changed": [n for n in present if n in bound and bound[n] != _digest(checkpoint / n)],
        "Missing": [name for name in bound if name not in present],
        "Added": added,
    }
    if found := [f"{what}: {_listed(names)}." for what, names in differences.items() if names]:
        return [say("other_weights", checkpoint=checkpoint, step=step, files=" ".join(found))], []
    if unbound:
        return [], [say("unbound", bound=_listed([*bound]), unbound=_listed(unbound))]
    return [], []


def _anchored_head(checkpoint: Path) -> str:
    try:
        return str(json.loads((checkpoint / ANCHOR).read_bytes())["head"])
    except OSError, ValueError, KeyError, TypeError:
        raise InputError(
            f"{checkpoint} has no readable {ANCHOR}. "
            "Name a checkpoint folder that was saved with the audit attached."
        ) from None


def _weight_files(checkpoint: Path) -> list[str]:
    files = filter(Path.is_file, checkpoint.rglob("*", recurse_symlinks=True))
    names = (file.relative_to(checkpoint).as_posix() for file in files)
    return sorted(name for name in names if not _NO_WEIGHTS.fullmatch(name))


def _digest(file: Path) -> str:
    return "blake3:" + blake3(max_threads=blake3.AUTO).update_mmap(file).hexdigest()


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if names[3:] else ""
    return ", ".join(names[:3]) + more
