"""What a credential looks like, and what only resembles one."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

REDACTED = "<REDACTED>"

# The services that give their tokens a prefix, and the fewest characters that follow it.
_PREFIXES = {
    r"hf_|api_org_|gh[pousr]_|npm_|gsk_|r8_|dop_v1_|shp(?:at|ss)_|dapi|sk_[0-9a-f]{4}": 30,
    r"sk-|xai-|pplx-|nvapi-|tvly-|glpat-|github_pat_|pypi-Ag|wandb_v1_|lsv2_|whsec_|ya29\.": 20,
    r"AIza|GOCSPX-": 24,
    r"[sr]k_(?:live|test)_|xox[abeprs]-|xapp-": 10,
}
_NAME = (
    r"(?:api|access|secret|private|account|subscription|openai|anthropic|wandb)[_ -]?key(?:_base)?"
    r"|passw(?:or)?d|passphrase|_pass|pwd|secret|token|session_?id|login\(key|[?&]sig"
)
_QUOTE = r"""\\*["']"""  # JSON within JSON escapes it
_ASSIGNED = r"""[\\"'\]*]{0,9} {0,20}(?:: ?str ?=|:=|=>|[=:])\*{0,2} {0,20}"""
_BARE = r"""[^\s"'\\,;&<>(){}\[\]`]"""
_QUOTED = r"""[^\s"'\\]"""
# Letters beside digits or symbols, or a capital within a word: names and numbers have neither.
_MIXTURE = r"[A-Za-z][0-9!@#$%^*?]|[0-9!@#$%^*?][A-Za-z]|[a-z][A-Z]"
_DENSE = r"\d[A-Za-z+/-]+\d|[!@#$%]|(?:[a-z][A-Z][A-Za-z\d+/]*){3}"
# The names' ends alone, since a hint takes time to compile for every alternative.
_NAME_END = r"key|y_base|_pass|passw(?:or)?d|phrase|pwd|secret|token|n_?id|[?&]sig"
_NAMED = rf"""(?i:{_NAME_END})[\\"'\]*]* *(?:: ?str ?=|[=:])[*=> ]*"""
_PEM = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_BREAK = r"""(?:[\s"'+,#>*|:]|\\+[nr]?|\d{1,5}(?=[\s:|\\]))"""  # with any line number
# A word's start, which may follow an escaped line break, a colour code or an encoded space.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=[\[\d]m)|(?<=%[0-9A-F]{2}))"

_CREDENTIAL_NAME = re.compile(
    r"(?:(?:api|access|secret|private|account|subscription|openai|anthropic|wandb|aws)[_ -]?key"
    r"|passw(?:or)?d|passphrase|(?:db|smtp|user|admin)_pass|authorization|credentials?"
    r"|(?:api|app|client|jwt|webhook)[_ -]?secret"
    r"|(?:access|api|auth|bearer|bot|github|hf|hub|refresh|session)[_ -]?token)$",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r"\$[a-z_]\w*|\$?[{<\[(].*|%[s(].*|(.)\1*"
    r"|(?:my|your|the)?[_-]?(?:pass(?:w(?:or)?d)?|pwd?|secret|token)"
    r"|true|false|none|null|",
    re.IGNORECASE | re.DOTALL,
)
_CLASSES = [re.compile(kind) for kind in ("[a-z]", "[A-Z]", "[0-9]", r"[^\w./:-]")]


def _is_given(value: str) -> bool:
    return not _PLACEHOLDER.fullmatch(value)


def _is_random(value: str) -> bool:
    """Whether it reads as generated or as a real password, and not as a name or a number."""
    is_reference = re.fullmatch(
        r"[A-Za-z_]\w*(?:\.(?:[a-z_]{2}\w*|[A-Z\d]+_[A-Z\d_]+|[A-Z]{2,}))+|[/~]/?[a-z.][\w.-]*/.*",
        value,
    )
    if is_reference or not _is_given(value) or not re.search(_MIXTURE, value):
        return False
    mixed = sum(bool(kind.search(value)) for kind in _CLASSES) > 2
    return mixed or len(re.findall(r"\d+", value)) > 1 or len(re.findall("[a-z][A-Z]", value)) > 5


def _is_opaque(value: str) -> bool:
    """With no quotes round it, it must not read as a type, a variable or a formula either."""
    if re.search("[!@#$%]", value):
        return _is_random(value)
    runs = " ".join(re.findall("[A-Za-z0-9]{8,}", value))
    is_dense = len(re.findall(r"\d+", runs)) > 1 or len(re.findall("[a-z][A-Z]", runs)) > 5
    is_grouped = re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4,12}){4}", value)
    return bool((is_dense or is_grouped) and re.search(_DENSE, value)) and _is_random(value)


def _is_url_password(value: str) -> bool:
    return _is_given(value) and not re.match(r"\d+[?#]", value)  # a port, and then a query


def _is_generated(token: str) -> bool:
    """Names such as sk-estimator-doc-link and hf_hub_download share a prefix with tokens."""
    return bool(re.search(r"[A-Za-z0-9]{16}|^xox|_live_|_test_", token)) or (
        bool(re.search("[A-Z]", token)) and bool(re.search(r"\d", token))
    )


class Kind(NamedTuple):
    """`hint` is for Hyperscan, and matches wherever `pattern` might. Group 1 is the secret.

    A brief kind shows within a few words of its hint, so a false hint is quickly dismissed.
    """

    hint: str
    pattern: re.Pattern[str]
    accepts: Callable[[str], bool] = _is_given
    is_brief: bool = False


def _prefixed(prefix: str, fewest: int) -> Kind:
    # Where tokens are letters and digits alone, names with underscores cannot be taken for them.
    body = "[A-Za-z0-9]" if fewest == 30 else r"[A-Za-z0-9_-]"
    tail = r"(?:\.[A-Za-z0-9_-]{16,})*"
    pattern = re.compile(rf"{_START}((?:{prefix}){body}{{{fewest},}}{tail})")
    return Kind(rf"(?:{prefix}){body}{{10}}", pattern, _is_generated, is_brief=True)


def _kind(hint: str, pattern: str, accepts: Callable[[str], bool] = _is_given) -> Kind:
    return Kind(
        hint, re.compile(pattern, re.ASCII), accepts, is_brief=accepts in (_is_random, _is_opaque)
    )


KINDS = (
    *(_prefixed(prefix, fewest) for prefix, fewest in _PREFIXES.items()),
    _kind("A[KS]IA[0-9A-Z]{8}", rf"{_START}(A[KS]IA[0-9A-Z]{{16}})\b"),
    _kind(r"SG\.[\w-]{8}", rf"{_START}(SG\.[\w-]{{16,}}\.[\w-]{{16,}})"),
    _kind(r"\.eyJ", rf"{_START}(eyJ[\w-]{{8,512}}+\.eyJ[\w-]{{4,}}+\.[\w-]*)"),  # a JWT
    _kind(
        "hooks.slack.com/|/api/webhooks/",
        r"(?:hooks\.slack\.com/services|/api/webhooks)/([\w/-]{24,})",
        _is_random,
    ),
    _kind(
        "PRIVATE KEY",
        rf"({_PEM}{_BREAK}{{0,80}}+(?:[A-Za-z0-9+/]{{8}}|Proc-Type|Version)"
        # To its last line or, if that was cut off, to the end of the key's own characters.
        rf"(?:(?:[^-]|-(?!----))*+-----END [A-Z ]+-----"
        rf"|[\w+/=]*(?:{_BREAK}++(?:[\w+/=]{{16,}}|[\w+/=]+$))*))",
    ),
    _kind(
        r"""://[^\s:/@"']*:[^\s/@"']+@""",
        r"""://[^\s:/@"'\\]*+:([^\s/"'\\]+)@(?=[\w\[])""",
        _is_url_password,
    ),
    _kind(
        rf"(?i:bearer|authorization.{{2,8}}(?:basic|token)) [\w.~+/-]*(?:{_MIXTURE})",
        r"(?i:bearer|authorization.{2,8}(?:basic|token)) ([\w.~+/-]{12,}=*)",
        _is_random,
    ),
    _kind(
        rf"{_NAMED}{_QUOTE}{_QUOTED}*(?:{_MIXTURE})",
        rf"(?i:{_NAME}){_ASSIGNED}{_QUOTE}({_QUOTED}{{8,2048}}+)",
        _is_random,
    ),
    _kind(
        rf"{_NAMED}{_BARE}*(?:{_DENSE})",
        rf"(?i:{_NAME}){_ASSIGNED}({_BARE}{{8,2048}}+)(?![(\[])",
        _is_opaque,
    ),
    _kind(  # as a shell lists its variables
        rf"(?:KEY|PASS|PASSWORD|SECRET|TOKEN)={_BARE}*(?:{_MIXTURE})",
        rf"(?:API_?KEY|_PASS|PASSWORD|SECRET|_TOKEN)=({_BARE}{{8,256}}+)(?![(\[])",
        _is_random,
    ),
    _kind(
        r"--(?:api-key|password|token) |(?:-u|--user) [\w\"'.@-]+:",
        rf"""(?:--(?:api-key|password|token) ["']?|(?:-u|--user) [\w"'.@-]+:)({_BARE}{{8,256}})""",
        _is_random,
    ),
    _kind(r"\d:AA[\w-]{8}", r"\d{8}:(AA[\w-]{32,})"),  # a Telegram bot's token
)
# The end of any JSON key that `names_a_credential` might accept.
KEY_HINT = r'(?i)(?:key|passw(?:or)?d|pass|passphrase|authorization|credentials?|secret|token)": '


def names_a_credential(name: str, value: str) -> bool:
    """For a dataset's column, or a field of a message. A task's `secret` may be just its answer."""
    if _CREDENTIAL_NAME.search(name):
        return _is_given(value)
    is_opaque = re.fullmatch(r"[\w.+/=-]{16,}", value) and _is_random(value)
    return bool(is_opaque) and name.lower().endswith(("secret", "token"))


def is_distinctive(secret: str) -> bool:
    """Whether any other appearance of it must be the secret too, and not a word or a number."""
    return len(secret) >= 8 and not re.fullmatch(r"[A-Za-z][a-z]{,14}|[\d.]{,15}", secret)


def from_environment() -> frozenset[str]:
    """The values of this process's variables that are named like credentials."""
    return frozenset(
        value
        for name, value in os.environ.items()
        if re.search(r"(?i)(?:^|_)(?:TOKEN|KEY|SECRET)(?:_|$)|PASSW(?:OR)?D|APIKEY", name)
        and is_distinctive(value)
        # Such names are also given to paths, special tokens and the keys of a dataset.
        and (_CREDENTIAL_NAME.search(name) or not re.fullmatch(r"[/~<].*|[a-z_]+", value))
    )
