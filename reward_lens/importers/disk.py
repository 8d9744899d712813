"""Scratch space on the record's own disk, since the system's is often small or in memory."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from reward_lens.errors import InputError

IN_MEMORY = 16 * 2**20


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


@contextmanager
def spool_beside(path: Path) -> Iterator[IO[bytes]]:
    """An unnamed file. Any write that the disk refuses meanwhile becomes a clear error."""
    try:
        folder = str(nearest_folder(path))
        with SpooledTemporaryFile(IN_MEMORY, buffering=2**18, dir=folder) as spool:
            yield spool
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space and try again, or choose" if is_full else "Choose"
        raise InputError(
            f"Cannot write a record in {path}: {error.strerror or error}. {remedy} another path."
        ) from None
