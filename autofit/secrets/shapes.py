"""Finds secrets in free text: by their shape, or by a name that stands before them."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from autofit.secrets.names import is_placeholder, is_secret, is_secret_name, looks_generated


class Found(NamedTuple):
    start: int
    end: int
    label: str  # what it is to the text around it, such as "password"; may be empty


class _Shape(NamedTuple):
    marker: str  # the pattern is tried only on text that has this, which few lines of a log do
    pattern: str  # its last group is the secret
    label: str = ""
    confirm: Callable[[str], bool] = bool


def _is_no_word(value: str) -> bool:
    return looks_generated(value) or not value.rstrip(".").isalpha()


# No pattern takes in a quote or half an escape, so JSON stays valid when a match is replaced.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nt])|(?<=\dm))"  # also after an escaped line break or a colour code
_IN_URL = r"""[^\s"'\\<>&#,(){}\[\]]"""
_WEBHOOKS = (
    r"hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks|[\w.-]+\.office\.com/webhook\w*|"
    r"open\.(?:feishu\.cn|larksuite\.com)/open-apis/bot/v2/hook|hooks\.zapier\.com/hooks"
)
_SHAPES = (
    _Shape("sk-", _START + r"(sk-(?=[\w-]{0,200}[A-Za-z0-9]{14})[\w-]{16,})"),
    _Shape("k_live_", _START + r"([sr]k_live_[A-Za-z0-9]{16,})"),
    _Shape("hf_", _START + r"(hf_[A-Za-z0-9]{30,})"),
    *(_Shape(f"gh{kind}_", _START + rf"(gh{kind}_\w{{30,}})") for kind in "pousr"),
    _Shape("github_pat_", r"(github_pat_\w{20,})"),
    _Shape("glpat-", r"(glpat-[\w-]{20,})"),
    _Shape("wandb_v1_", r"(wandb_v1_\w{30,})"),
    _Shape("xox", _START + r"(xox[a-z]-[A-Za-z0-9-]{10,})"),
    *(_Shape(kind, _START + rf"({kind}[A-Z0-9]{{16}})(?![A-Za-z0-9])") for kind in ("AKIA", "ASIA")),
    _Shape("AIza", _START + r"(AIza[\w-]{30,})"),
    _Shape(".eyJ", _START + r"(eyJ[\w-]{8,2000}\.eyJ[\w-]{4,}\.[\w-]*)"),
    _Shape(
        "PRIVATE KEY",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[\w+/=\s:,-]|\\+[nr]){16,}?(?:-----END [A-Z ]+-----|\Z))",
    ),
    _Shape("earer ", r"[Bb]earer +([\w.~+/-]{8,}=*)", "token", _is_no_word),
    _Shape("Basic ", r"Basic ([A-Za-z0-9+/]{12,}=*)", "token", looks_generated),
    _Shape("hook", rf"(https?://(?:{_WEBHOOKS})/{_IN_URL}{{8,}})"),
    _Shape("/bot", r"api\.telegram\.org/bot(\d+:[\w-]{20,})", "token"),
    # Neither a port before a path with an @ in it, nor an image's tag before its digest.
    _Shape("://", r"""://[^\s/:@"'\\]*:(?!\d+/|\$\{)([^\s/"'\\]{1,2000}|[^\s@"'\\]{1,200})@(?!sha256:)""", "password"),
    _Shape("://", r"://([\w%.~-]{12,})(?::[^\s/@]{0,2000})?@", "token", looks_generated),
)
_QUERY = rf"[?&](?:amp;)?([\w.-]{{1,40}})=({_IN_URL}{{6,}})"
_SIGNS = r"(?i)(?:^|-)(?:sig|signature|credential)$|^(?:AWSAccessKeyId|Key-Pair-Id)$"
# The value is only looked at, since it may be the next name.
_SETTING = (
    r"""(?<![\w.-])(?:([\w.-]{1,80})\\*["']? *[:=] *|(--[\w.-]{1,80})(?:\\*["'],)? +)"""
    r"""(?="((?:[^"\\\n]|\\.){1,4096})"|'([^'"\\\n]{1,4096})'|(?:\\+")?([^\s"'\\,;&(){}\[\]]{1,4096}))"""
)
_MAY_NAME_ONE = re.compile(r"""(?:token|key|secret|pass|password|passwd|pwd|auth|credentials?|dsn|webhook)[\\"' :=]""")


def by_shape(text: str) -> Iterator[Found]:
    for marker, pattern, label, confirm in _SHAPES:
        if marker in text:
            for match in re.finditer(pattern, text):
                if confirm(match[1]) and not is_placeholder(match[1]):
                    yield Found(*match.span(1), label)
    if "?" in text and "=" in text:
        for match in re.finditer(_QUERY, text):
            if re.search(_SIGNS, match[1]) or is_secret(match[1], match[2]):
                yield Found(*match.span(2), match[1])


def by_name(text: str) -> Iterator[Found]:
    """As in `a_token=X`, `"password": "X"` and `--api-key X`."""
    if not _MAY_NAME_ONE.search(text.lower()):
        return
    position = 0
    setting = re.compile(_SETTING)
    while match := setting.search(text, position):
        position = match.end()
        name = match[1] or match[2]
        group = next(group for group in (3, 4, 5) if match[group])
        # A prompt may say "the secret: practice".
        is_prose = group == 5 and ":" in match[0] and match[group].rstrip(".!?").isalpha()
        if is_secret(name, match[group]) and (not is_prose or looks_generated(match[group])):
            position = match.end(group)
            yield Found(*match.span(group), name)


def in_output(text: str) -> Iterator[Found]:
    """Stricter about names, since output has prose and code, such as `token=args.token` in a traceback."""
    yield from by_shape(text)
    for found in by_name(text):
        value = text[found.start : found.end]
        has_letters_and_digits = re.search(r"[A-Za-z]", value) and re.search(r"\d", value)
        is_password = is_secret_name(found.label) and len(value) >= 6 and has_letters_and_digits
        if "${" not in value and (looks_generated(value) or (is_password and not re.search(r"[. ]", value))):
            yield found
