"""Where records lie, and which of those in one folder is the newest."""

import json
import re
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from reward_lens.errors import InputError
from reward_lens.record.schema import FORMAT, MANIFEST, READABLE, VERSION

DEFAULT_NAME = re.compile(r"_?audit(-\d+)?")


def manifest_of(path: Path) -> dict[str, Any] | None:
    """None unless `path` is a record, of whatever version."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        return manifest if manifest["format"] == FORMAT and "version" in manifest else None
    except OSError, ValueError, KeyError, TypeError:
        return None


def require_record(path: Path) -> dict[str, Any]:
    """Returns its manifest."""
    if not (manifest := manifest_of(path)):
        cause = f"it has no readable {MANIFEST}" if path.exists() else "it does not exist"
        nearby = records_in(path) if path.exists() else runs_beside(path)
        remedy = (
            f"Did you mean {nearby[0]}?"
            if nearby
            else "Name the run's output_dir, or the folder that AuditCallback wrote."
        )
        raise InputError(f"{path} is not a record: {cause}. {remedy}")
    if manifest["version"] not in READABLE:
        raise InputError(
            f"The record at {path} has format version {manifest['version']!r}, and this "
            f"reward-lens reads versions up to {VERSION}. Upgrade reward-lens."
        )
    return manifest


def stamp(path: Path) -> None:
    """Note in the manifest that a run begins, or resumes, now."""
    now = datetime.now(UTC).isoformat(timespec="microseconds")
    new = {
        "format": FORMAT,
        "version": VERSION,
        "created": now,
        "writer": version("reward-lens-audit"),
    }
    earlier, draft = manifest_of(path), path / "record.draft"
    if earlier:
        earlier.setdefault("first_version", earlier["version"])
    manifest = earlier | {"version": VERSION, "resumed": now} if earlier else new
    draft.write_text(json.dumps(manifest, indent=2) + "\n")
    draft.replace(path / MANIFEST)


def records_in(folder: Path) -> list[Path]:
    """The records directly inside `folder`, from the one that last began or resumed backwards."""
    found = []
    for file in folder.glob(f"*/{MANIFEST}"):
        if manifest := manifest_of(file.parent):
            # All times are in UTC, so they sort as text. In a tie, audit-10 follows audit-9.
            began, name = manifest.get("resumed") or manifest.get("created"), file.parent.name
            found.append((str(began or ""), len(name), file.parent))
    return [path for *_, path in sorted(found, reverse=True)]


def newest_at(path: Path) -> Path:
    """`path` itself, unless it is a folder with records in it."""
    inside = [] if manifest_of(path) else records_in(path)
    # A run's own records come before those that were named by hand, such as an import.
    return min(inside, key=lambda other: not DEFAULT_NAME.fullmatch(other.name), default=path)


def runs_beside(path: Path) -> list[Path]:
    """The records with a default name in the folder that holds `path`, newest first."""
    return [other for other in records_in(path.parent) if DEFAULT_NAME.fullmatch(other.name)]


def newer_than(path: Path) -> Path | None:
    """The latest run into the same folder. Records that the user named are separate runs."""
    path = path.resolve()
    runs = runs_beside(path) if DEFAULT_NAME.fullmatch(path.name) else []
    return runs[0] if path in runs[1:] else None


def is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def require_free(path: Path) -> None:
    if not is_free(path):
        raise InputError(
            f"{path} already holds files, and a new record never overwrites any. "
            "Choose another path, or move the old one away."
        )


def first_free(path: Path) -> Path:
    """`path`, or else `path-2` and so on."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in count(2))
    return path if is_free(path) else next(filter(is_free, numbered))
