"""Load a saved SB3 model of the algorithm that a record names."""

import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

from reward_lens.errors import InputError
from reward_lens.tap.sb3.settings import ALGORITHMS


def load(file: str | PathLike[str], algorithm: object) -> Any:
    """As with SB3's own `load`, this runs the pickles inside the file that the caller names."""
    if algorithm not in ALGORITHMS:
        raise InputError(
            f"The record is not of one of {', '.join(ALGORITHMS)}. Load the model yourself, and "
            "pass it in Python."
        )
    path = Path(file) if Path(file).is_file() else Path(f"{file}.zip")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{file} is not a saved model. Name a file that model.save() wrote.")
    try:
        return ALGORITHMS[str(algorithm)].load(path, device="cpu")
    except Exception as error:
        raise InputError(f"{file} does not load as {algorithm}: {error!r}.") from error
