"""Keeps tokens and keys out of what autofit stores."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

# "token" alone is also a word of the trade: eos_token, max_new_tokens, tokenizer.
_NAME = re.compile(
    r"(?:^|_)(?:(?:hf|hub|auth|access|api|wandb|github|gh|bearer|session|service|user)_token|"
    r"(?:api|access|secret|private|wandb)_?key|secret|password|passwd|credentials?)(?:_|$)|^token$"
)
_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{20,}|\bgh[pousr]_\w{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
# A key, and its value unless that is the next key.
_SETTING = re.compile(r"""(([\w-]+)["']?\s*[:=]\s*)(?![\w-]+:)("[^"]*"|'[^']*'|[^\s,{}&?$/]+)""")
_OWN_TOKENS = r"eos|bos|pad|unk|sep|cls|mask|image|special"
_NOT_SECRET = {"true", "false", "none", "null"}
_SHORTEST = 6  # anything shorter would be struck from the middle of ordinary words


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")))


class Secrets:
    """Each secret is written as a reference to an environment variable, which run.sh reads when it runs."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._names: dict[str, str] = {}
        for name, value in environment.items():
            if (is_secret_name(name) or name.upper().endswith("_TOKEN")) and name.isidentifier():
                self._add(value, name)
            for found in _VALUE.findall(value):
                self._add(found, name if found == value and name.isidentifier() else "AUTOFIT_SECRET")
        for previous, word in zip(["", *command], command, strict=False):
            name, equals, value = word.partition("=")
            if equals and is_secret_name(name):
                self._add(value, _variable(name))
            elif previous.startswith("-") and "=" not in previous and is_secret_name(previous) and word[:2] != "--":
                self._add(word, _variable(previous))
            for found in _VALUE.findall(word):
                self._add(found, "AUTOFIT_SECRET")
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")") if self._names else None

    def _add(self, value: str, name: str) -> None:
        if len(value) >= _SHORTEST and value.lower() not in _NOT_SECRET and value not in self._names:
            taken = set(self._names.values())
            self._names[value] = name if name not in taken else f"{name}_{len(taken)}"

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda match: f"${{{self._names[match[0]]}}}", text) if self._pattern else text

    def quote(self, word: str) -> str:
        """One word for a shell script."""
        parts = self._pattern.split(word) if self._pattern else [word]
        if len(parts) == 1:
            return shlex.quote(word)
        return "".join(
            f'"${{{self._names[part]}:?set it to the secret that autofit did not store}}"'
            if part in self._names
            else shlex.quote(part)
            for part in parts
            if part
        )


def _variable(flag: str) -> str:
    return "AUTOFIT_SECRET_" + re.sub(r"[^A-Z0-9]+", "_", flag.upper()).strip("_")


def hide_in_config(line: str) -> str:
    """A line of a config file, without the secret that it may hold."""

    def hidden(setting: re.Match[str]) -> str:
        name = setting[2].lower()
        is_secret = (
            is_secret_name(name) or name == "sig" or (name.endswith("_token") and not re.search(_OWN_TOKENS, name))
        )
        return f"{setting[1]}…" if is_secret else setting[0]

    return _VALUE.sub("…", _SETTING.sub(hidden, line))
