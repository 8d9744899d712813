"""What the user gave `AuditCallback`, as the adapters receive it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from reward_lens.record import Feature
from reward_lens.tap.schedule import Every


class Options(NamedTuple):
    path: Path | None
    features: Mapping[str, Feature]
    probe_every: Every
    digest_every: Every
