"""Find a run's files, and read the step from a path that gives it."""

import re
from pathlib import Path

from reward_lens.errors import InputError

_STEP = re.compile(r"(?<![a-z])step[\W_]?(\d+)", re.IGNORECASE)
_VARYING = re.compile(r"_[0-9a-f]+(?=\.table\.json)|\d+")  # W&B adds a hash to each name
_NO_TRAINING = ("val_data_step", "logging.jsonl")  # NeMo-RL and ms-swift may write these first
_IN_A_FOLDER = (
    "completions/completions_*.parquet",
    "completions_*.parquet",
    "completions.jsonl",
    *(
        f"{within}train/{subset}/traces.jsonl"
        for subset in ("all", "effective")
        for within in ("rollouts/step_*/", "step_*/", "")
    ),
    "traces.jsonl",
    "results.jsonl",
    "train_data_step*.jsonl",
    "[0-9]*.jsonl",
    *(f"{within}*.table.json" for within in ("files/media/table/", "media/table/", "")),
    "*.parquet",
    "*.jsonl",
    "*.csv",
)


def find_files(source: Path) -> list[Path]:
    """In the order of the numbers in their paths. There may be none yet."""
    if not source.is_dir():
        return [source] if source.exists() else []
    matches = (
        [
            file
            for ending in ("", ".gz")
            for file in source.glob(pattern + ending)
            if not file.name.startswith(_NO_TRAINING)
        ]
        for pattern in _IN_A_FOLDER
    )
    files = next(filter(None, matches), [])
    kinds = {_VARYING.sub("", file.name.removesuffix(".gz")): file.name for file in sorted(files)}
    if len(kinds) > 1:
        names = ", ".join(list(kinds.values())[:4])
        raise InputError(f"{source} holds unrelated files ({names}). Name the one to import.")
    for file in files:
        if file.suffix == ".gz" and file.with_suffix("").exists():
            raise InputError(f"{source} holds both {file.stem} and {file.name}. Move one away.")
    return sorted(files, key=lambda file: [int(n) for n in re.findall(r"\d+", shown(file))])


def shown(file: Path) -> str:
    """Its name, with the folders that tell it from the other steps' files."""
    parts = file.absolute().parts[-4:]
    is_nested = len(parts) == 4 and _STEP.fullmatch(parts[0]) and parts[1] in ("train", "eval")
    return "/".join(parts) if is_nested else file.name


def step_of(file: Path) -> int | None:
    found = _STEP.search(shown(file))
    return int(found[1]) if found else None
