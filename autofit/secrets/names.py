"""Tells a secret by the name of its setting, and by its value where the name leaves doubt."""

import enum
import functools
import os
import re

_SERVICES = (
    "api|access|auth|secret|private|license|signing|encryption|hf|hub|huggingface|wandb|comet|neptune|mlflow|swanlab|"
    "clearml|openai|anthropic|aws|azure|gcp|s3|github|gh|gitlab|slack|discord|telegram|kaggle|ssh|"
    "client|consumer|subscription"
)
_CERTAIN = re.compile(
    rf"(?:^|_)(?:(?:{_SERVICES})_?(?:token|key)s?|(?:bearer|session|service|refresh|oauth|sas|security|vault)_?token|"
    r"(?:db|database|sql|mysql|pg|postgres|redis|mongo|smtp|mail|ftp|proxy|admin|user|ssh|login)_?(?:pass|pw|pwd)|"
    r"[a-z]*(?:password|passwd|passphrase)|secret|credentials?|creds|authorization|webhook(?:_url|_uri)?|"
    r"access_key_id|connection_string|(?:sentry|db|database)_dsn|(?:basic|http|proxy)_auth)$|"
    r"^token$|^autofit_secret(?:_|$)"
)
# A switch or a count, as in use_webhook and max_secret.
_SWITCH = re.compile(r"(?:use|no|with|is|has|add|enable|disable|require|skip|num|n|max|min)_(?!auth_token$)")
# It says something about a secret, or about a tokenizer's token, and is not one.
_DESCRIBES = re.compile(
    r"_(?:file|path|dir|folder|sock|name|names|env|var|ids?|idx|index|len|length|size|dim|bits|type|mode|format|"
    r"column|field|mask|prefix|suffix|pattern|count|limit|budget|weight|ratio|prob|method|provider|endpoint|host)$"
)
_OF_THE_TRADE = re.compile(
    r"(?:^|_)(?:(?:eos|bos|eot|eod|eom|pad|padding|unk|sep|cls|mask|image|img|video|audio|vision|special|instance|class|"
    r"placeholder|initializer|modifier|trigger|concept|start|end|stop|prefix|suffix|middle|blank|delimiter|think|"
    r"response|assistant|system|lang|language|new|added|extra|per)_tokens?|"
    r"(?:text|label|labels|image|audio|video|caption|input|output|target|source|prompt|response|answer|question|chosen|"
    r"rejected|messages?|content|role|column|field|data|dataset|split|metric|monitor|loss|reward|sort|group|cache|"
    r"model|module|state|dict|stage|cond|feature|index|id|primary|partition|object|public|ignore|rng)_keys?)$"
)
_LIKELY = re.compile(
    r"(?:^|_)(?:token|pwd|pw|auth|dsn|bearer|cookie|jwt|pat)$|"
    rf"(?:^|_)(?:password|passwd|secret|(?:{_SERVICES})_(?:token|key))_"
)
_POSSIBLE = re.compile(
    r"(?:^|_)(?:tokens?|[a-z]*keys?|pass|secrets?|passwords|credentials?|auth|webhooks?|sig|signature)(?:_|$)"
)
_NO_VALUE = re.compile(
    r"true|false|yes|no|on|off|none|null|nil|auto|default|empty|unset|dummy|todo|word|char|bpe|bearer|basic|token|"
    r"x+|\W+|\d{1,3}|<.*>|\[.*\]|\$\{.*\}|\$[a-z_]+|\{\{.*\}\}|your[ _-].*",
    re.IGNORECASE,
)
_FILE = re.compile(r"[\w./~-]*\.(?:py|json|jsonl|ya?ml|toml|ini|cfg|txt|env|pem|key|crt|csv|pt)")


class _Odds(enum.Enum):
    """What a name alone says."""

    NONE = enum.auto()
    POSSIBLE = enum.auto()  # a secret if the value looks generated
    LIKELY = enum.auto()  # a secret unless the value is a plain word or number
    CERTAIN = enum.auto()


def snake_case(name: str) -> str:
    apart = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return re.sub(r"[^a-z0-9]+", "_", apart.lower()).strip("_")


@functools.lru_cache(maxsize=4096)
def _odds(name: str) -> _Odds:
    whole = snake_case(name)
    own = snake_case(name.rpartition(".")[2])
    if _CERTAIN.search(whole) and not _SWITCH.match(own):
        return _Odds.CERTAIN
    if _DESCRIBES.search(whole) or _OF_THE_TRADE.search(whole):
        return _Odds.NONE
    if _LIKELY.search(whole) and not _SWITCH.match(own):
        return _Odds.LIKELY
    return _Odds.POSSIBLE if _POSSIBLE.search(whole) else _Odds.NONE


def is_secret_name(name: str) -> bool:
    """Whether the name leaves no doubt. One that could also shape a job, such as `sort_key`, does not count."""
    return _odds(name) is _Odds.CERTAIN


def looks_generated(value: str) -> bool:
    """Whether it has a run of characters that nobody would choose as a name."""
    for run in re.findall(r"[A-Za-z0-9]{8,}", value):
        numbers = re.findall(r"\d+", run)
        is_mixed = len(numbers) >= 3 or (len(run) >= 12 and len("".join(numbers)) >= 3)
        changes_case = len(run) >= 12 and len(re.findall(r"[a-z][A-Z]", run)) > len(run) / 5
        if len(run) >= 24 or changes_case or (is_mixed and not run.isdigit()):
            return True
    return False


def _is_path(value: str) -> bool:
    if _FILE.fullmatch(value):
        return True
    # A key in base64 may begin with a slash.
    return value.startswith(("/", "./", "../", "~/")) and (not looks_generated(value) or os.path.exists(value))


def is_placeholder(value: str) -> bool:
    """Such as `null`, `<token>` or `${TOKEN}`."""
    return len(value) < 3 or bool(_NO_VALUE.fullmatch(value))


def is_secret(name: str, value: str) -> bool:
    """`name` is a flag, a variable, or a config's keys joined by dots."""
    odds = _odds(name)
    if odds is _Odds.NONE or is_placeholder(value) or _is_path(value):
        return False
    if odds is _Odds.CERTAIN:
        return True
    if re.search(r"\s", value):
        return False
    if odds is _Odds.LIKELY:
        return len(value) >= 6 and not re.fullmatch(r"[^\W\d]{1,11}|[\d.e-]{1,9}|[a-z]+(_[a-z]+)+|oauth2", value)
    # The key of a column or a metric is a name, perhaps with dots or slashes.
    is_no_name = len(value) >= 12 and not re.fullmatch(r"[\w.,:]+|.*/.*", value)
    return "://" not in value and (looks_generated(value) or (is_no_name and name.lower().endswith(("key", "pass"))))
