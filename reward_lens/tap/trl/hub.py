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
from reward_lens.record.schema import LEDGER, MANIFEST, SCHEMAS, TORN
from reward_lens.tap.patches import Overlay

# A record may share its folder with the model, so its own files are named.
_CONTENTS = (
    MANIFEST,
    "record.draft",
    LEDGER,
    ".lock",
    *(f"{table}/*" for table in (*SCHEMAS, TORN)),
)


def withhold_records() -> None:
    """For good and for every trainer in this process, since users push after training has ended.

    A trainer writes its patterns into the call, so they can be extended only on the way.
    """
    if getattr(trainer_module.hf_api, "func", None) is not _withholding_api:
        trainer_module.hf_api = partial(_withholding_api, trainer_module.hf_api)


def withhold_from_logs(trainer: Any) -> None:
    """TRL can upload its folder of completion logs on a timer."""
    if scheduler := getattr(trainer, "commit_scheduler", None):
        scheduler.ignore_patterns = [*scheduler.ignore_patterns, *_patterns(scheduler.folder_path)]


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
