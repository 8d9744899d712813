"""What the user gave `AuditCallback`, as the adapters receive it."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from reward_lens.errors import InputError
from reward_lens.record import Feature
from reward_lens.record.rollout import check_features
from reward_lens.recorder.intended import Intended, Marks
from reward_lens.recorder.schedule import Every, check_every

Reaction = Callable[[Any], object] | None


class Reactions(NamedTuple):
    """What to do about a live warning."""

    on_warning: Reaction = None
    stop_when: Reaction = None
    intended: Intended = Intended()

    @classmethod
    def checked(cls, on_warning: Reaction, stop_when: Reaction, intended: Marks) -> Reactions:
        for name, function in (("on_warning", on_warning), ("stop_when", stop_when)):
            if not (function is None or callable(function)):
                raise InputError(f"{name} must be a function of one warning.")
        return cls(on_warning, stop_when, Intended.of(intended))


UNREACTIVE = Reactions()


class Options(NamedTuple):
    path: Path | None
    features: Mapping[str, Feature]
    probe_every: Every
    digest_every: Every
    reactions: Reactions

    @classmethod
    def checked(
        cls,
        path: str | PathLike[str] | None,
        features: Mapping[str, Feature] | None,
        probe_every: Every,
        digest_every: Every,
        reactions: Reactions = UNREACTIVE,
    ) -> Options:
        check_every("probe_every", probe_every)
        check_every("digest_every", digest_every)
        folder = None if path is None else Path(path).expanduser().absolute()
        return cls(folder, check_features(features), probe_every, digest_every, reactions)
