"""Load the files that the caller names. As with SB3's own `load`, that runs their pickles."""

import json
import pickle
import zipfile
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

from reward_lens.errors import InputError

# A setting that each algorithm saves and none after it does.
_MARKS: dict[str, Any] = {
    "clip_range": PPO,
    "gae_lambda": A2C,
    "exploration_rate": DQN,
    "target_entropy": SAC,
    "policy_delay": TD3,
}


def load(file: str | PathLike[str]) -> Any:
    path = Path(file) if Path(file).is_file() else Path(f"{file}.zip")
    try:
        with zipfile.ZipFile(path) as archive:
            saved = json.loads(archive.read("data"))
        (algorithm, *_) = (kind for mark, kind in _MARKS.items() if mark in saved)
        return algorithm.load(path, device="cpu")
    except Exception as error:
        raise InputError(
            f"{file} does not load as a PPO, A2C, DQN, SAC or TD3 model ({error}). "
            "Name a file that model.save() wrote."
        ) from error


def load_all(files: Sequence[Path], normalisers: Sequence[Path]) -> dict[str, Any]:
    """Each model by its file's name, paired with its saved VecNormalize if those are given."""
    if normalisers and len(normalisers) != len(files):
        raise InputError(f"Got {len(normalisers)} normalisers for {len(files)} models.")
    if len(set(files)) < len(files):
        raise InputError("A model is named twice. Name each once.")
    models = [load(file) for file in files]
    if normalisers:
        models = list(zip(models, map(_normaliser, normalisers), strict=True))
    stems = [file.stem for file in files]
    return dict(
        zip(stems if len(set(stems)) == len(stems) else map(str, files), models, strict=True)
    )


def _normaliser(file: Path) -> Any:
    if str(file) == "none":
        return None
    try:
        normaliser = pickle.loads(file.read_bytes())
        vars(normaliser)["norm_obs"]
    except Exception as error:
        raise InputError(f"{file} is not a file that VecNormalize.save() wrote.") from error
    return normaliser
