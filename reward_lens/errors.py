"""The exceptions and the warning that users meet."""


class InputError(ValueError):
    """Something the caller supplied cannot be used. The message names the cause and the remedy."""


class VerificationError(Exception):
    """A record does not match its ledger, so no number is computed from it."""


class AuditWarning(UserWarning):
    """A fault or a finding during training. Training goes on."""
