"""Where records lie, and which of those in one folder is the newest."""

import json
import re
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from reward_lens.record.schema import FORMAT, MANIFEST, VERSION

DEFAULT_NAME = re.compile(r"_?audit(-\d+)?")


def manifest_of(path: Path) -> dict[str, Any] | None:
    """None unless `path` is a record, of whatever version."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        return manifest if manifest["format"] == FORMAT and "version" in manifest else None
    except OSError, ValueError, KeyError, TypeError:
        return None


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
    draft.write_text(json.dumps(earlier | {"resumed": now} if earlier else new, indent=2) + "\n")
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


def first_free(path: Path) -> Path:
    """`path`, or else `path-2` and so on."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in count(2))
    return path if is_free(path) else next(filter(is_free, numbered))
