"""Change how one object behaves, in ways that can be taken back."""

from collections.abc import Callable
from functools import partial
from typing import Any

Method = Callable[..., Any]


class Overlay:
    """Reads like `base` except for `changes`. Writes stay here."""

    def __init__(self, base: Any, **changes: Any) -> None:
        vars(self).update(changes, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def around(self, owner: Any, name: str, wrapper: Method) -> None:
        """Make `owner.name(...)` call `wrapper(original, ...)`."""
        own = vars(owner)
        self._undo.append(
            partial(setattr, owner, name, own[name])
            if name in own
            else partial(delattr, owner, name)
        )
        setattr(owner, name, partial(wrapper, getattr(owner, name)))

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
