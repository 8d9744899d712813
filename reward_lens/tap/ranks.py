"""The processes of one run. Only the first writes the record."""

from typing import TypeVar

from torch import distributed

T = TypeVar("T")


class Ranks:
    """Every rank must make the same calls in the same order, whatever has failed on it."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count, self.is_main = index, count, index == 0
        # A group of our own keeps these off the accelerator, and apart from the trainer's calls.
        self._group = distributed.new_group(backend="gloo") if count > 1 else None

    def share(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self._group:
            distributed.all_gather_object(values, value, self._group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and nothing on the others."""
        values = [value] * self.count * self.is_main
        if self._group:
            distributed.gather_object(value, values or None, 0, self._group)
        return values
