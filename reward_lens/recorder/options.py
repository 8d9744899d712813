"""What the user gave `AuditCallback`, as the adapters receive it."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from reward_lens.record import Feature
from reward_lens.record.rollout import check_features
from reward_lens.recorder.schedule import Every, check_every


class Options(NamedTuple):
    path: Path | None
    features: Mapping[str, Feature]
    probe_every: Every
    digest_every: Every

    @classmethod
    def checked(
        cls,
        path: str | PathLike[str] | None,
        features: Mapping[str, Feature] | None,
        probe_every: Every,
        digest_every: Every,
    ) -> Options:
        check_every("probe_every", probe_every)
        check_every("digest_every", digest_every)
        folder = None if path is None else Path(path).expanduser().absolute()
        return cls(folder, check_features(features), probe_every, digest_every)
