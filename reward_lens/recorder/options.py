"""What the user gave `AuditCallback`, as the adapters receive it."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from reward_lens.errors import InputError
from reward_lens.record import Feature
from reward_lens.record.rollout import check_features
from reward_lens.recorder.schedule import Every, check_every

OnWarning = Callable[[Any], object] | None


class Options(NamedTuple):
    path: Path | None
    features: Mapping[str, Feature]
    probe_every: Every
    digest_every: Every
    on_warning: OnWarning

    @classmethod
    def checked(
        cls,
        path: str | PathLike[str] | None,
        features: Mapping[str, Feature] | None,
        probe_every: Every,
        digest_every: Every,
        on_warning: OnWarning = None,
    ) -> Options:
        check_on_warning(on_warning)
        check_every("probe_every", probe_every)
        check_every("digest_every", digest_every)
        folder = None if path is None else Path(path).expanduser().absolute()
        return cls(folder, check_features(features), probe_every, digest_every, on_warning)


def check_on_warning(on_warning: object) -> None:
    if not (on_warning is None or callable(on_warning)):
        raise InputError("on_warning must be a function of one warning.")
