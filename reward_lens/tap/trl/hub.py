"""Keep records out of what a trainer uploads to the Hugging Face Hub.

A trainer uploads all of its `output_dir` but `_*` and `checkpoint-*`, by default in public.
"""

import glob
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import trainer as trainer_module

from reward_lens.record.folders import manifest_of
from reward_lens.record.schema import LEDGER, MANIFEST, SCHEMAS
from reward_lens.tap.patches import Overlay, Patches

# A record may share its folder with the model, so its own files are named.
_CONTENTS = (MANIFEST, "record.draft", LEDGER, ".lock", *(f"{table}/*" for table in SCHEMAS))


def withhold_records(trainer: Any) -> None:
    """This is never undone, since users push after training has ended."""
    for name in ("push_to_hub", "_push_from_checkpoint"):
        if getattr(getattr(trainer, name), "func", None) is not _push:
            setattr(trainer, name, partial(_push, getattr(trainer, name)))
    if scheduler := getattr(trainer, "commit_scheduler", None):  # TRL's, for its completion logs
        scheduler.ignore_patterns = [*scheduler.ignore_patterns, *_patterns(scheduler.folder_path)]


def _push(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The trainer writes its patterns into the call, so they can be extended only on the way.
    patches = Patches()
    patches.around(trainer_module, "hf_api", _withholding_api)
    try:
        return original(*args, **kwargs)
    finally:
        patches.remove()


def _withholding_api(original: Callable[[], Any]) -> Any:
    api = original()

    def upload_folder(*, folder_path: str, ignore_patterns: Any = (), **kwargs: Any) -> Any:
        ignored = [*ignore_patterns, *_patterns(folder_path)]
        return api.upload_folder(folder_path=folder_path, ignore_patterns=ignored, **kwargs)

    return Overlay(api, upload_folder=upload_folder)


def _patterns(folder: str | Path) -> list[str]:
    records = filter(manifest_of, (file.parent for file in Path(folder).rglob(MANIFEST)))
    places = (Path(glob.escape(str(record.relative_to(folder)))) for record in records)
    return [(place / name).as_posix() for place in places for name in _CONTENTS]
