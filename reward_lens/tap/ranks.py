"""The processes of one run. Only the first writes the record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils._python_dispatch import TorchDispatchMode


class _OtherRankError(Exception):
    pass


class _BeforeCollectives(TorchDispatchMode):
    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a DTensor then makes its own calls, and they come back here
        if "c10d" in op.namespace and not op.__name__.startswith(("wait", "_wrap")):
            self._check()
        return op(*args, **kwargs or {})


class Ranks:
    """Every rank must make the same calls in the same order, whatever has failed on it."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count, self.is_main = index, count, index == 0
        # A group of our own keeps these off the accelerator, and apart from the trainer's calls.
        self._group: Any = distributed.new_group(backend="gloo") if count > 1 else None

    def share[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self._group:
            distributed.all_gather_object(values, value, self._group)
        return values

    @contextmanager
    def lockstep(self, has_collectives: bool) -> Iterator[Callable[[Tensor], Tensor]]:
        """For work with collectives of its own, such as a sharded model's passes.

        The ranks check on each other before every one. A rank that fails says so at the next check
        and raises its error. The others leave the block there, so none waits for it. The block
        is given a function that sums a tensor over the ranks, in place and on its device.
        """
        failures = torch.tensor(0)

        def check(has_failed: bool = False) -> None:
            if self._group and not failures:  # once a failure is known, no rank checks again
                distributed.all_reduce(failures.fill_(has_failed), group=self._group)
            if failures and not has_failed:
                raise _OtherRankError

        def add_up(tensor: Tensor) -> Tensor:
            if self._group:
                check()
                distributed.all_reduce(tensor)
            return tensor

        try:
            with _BeforeCollectives(check) if has_collectives else nullcontext():
                yield add_up
            check()
        except _OtherRankError:
            pass
        except Exception:
            check(has_failed=True)
            raise
