"""Record an RL run, then measure what its reward taught."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reward_lens.errors import AuditWarning, InputError, VerificationError

if TYPE_CHECKING:
    from reward_lens import measure, rules
    from reward_lens.envs.replay import replay
    from reward_lens.importers import import_run
    from reward_lens.record import Record, Rollout, Verification, open_record
    from reward_lens.recorder.language.recorder import LanguageRecorder
    from reward_lens.report import write_report, write_rule_report
    from reward_lens.tap import AuditCallback
    from reward_lens.tap.wrapper import AuditWrapper

__all__ = [
    "AuditCallback",
    "AuditWarning",
    "AuditWrapper",
    "InputError",
    "LanguageRecorder",
    "Record",
    "Rollout",
    "Verification",
    "VerificationError",
    "import_run",
    "measure",
    "open_record",
    "replay",
    "rules",
    "write_report",
    "write_rule_report",
]

_HOMES = {
    "AuditCallback": "tap",
    "AuditWrapper": "tap.wrapper",
    "LanguageRecorder": "recorder.language.recorder",
    "Record": "record",
    "Rollout": "record",
    "Verification": "record",
    "import_run": "importers",
    "open_record": "record",
    "replay": "envs.replay",
    "write_report": "report",
    "write_rule_report": "report",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts quickly.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
