"""The one progress bar."""

from tqdm.auto import tqdm


def progress(items: object, task: str, total: int | None = None) -> tqdm:
    """It appears only on a terminal, and only once the work proves long."""
    return tqdm(items, desc=task, total=total, delay=2, leave=False, disable=None)
