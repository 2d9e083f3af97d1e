"""One simple command within the text of `bash -c`, taken out as words and put back with others."""

import re
import shlex

from autofit.launchers.base import MARK

_EXPANSION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\$\{[^}]*\}|`[^`]*`"
_WORD = re.compile(
    rf"""(?:[ \t]|\\\n)*(?!\d+[<>]|\#)((?:{_EXPANSION}|[^\s'"\\;&|()<>]|\\[^\n]|'[^']*'|"(?:[^"\\]|\\.)*")+)""", re.S
)


class _Word(str):
    """A word without its quotes, which remembers how it was typed."""

    typed: str


def words_at(script: str, offset: int) -> tuple[list[str], int]:
    """The words from `offset` up to an operator or a redirection, and the offset at which they end."""
    words: list[str] = []
    while found := _WORD.match(script, offset):
        word = _Word(re.sub(r"""['"\\]""", "", found[1]))
        word.typed = found[1]
        words.append(word)
        offset = found.end()
    return words, offset


def join(words: list[str]) -> str:
    """The user's words stay as they were typed, so that the shell still expands them."""
    return " ".join(map(_typed, words))


def _typed(word: str) -> str:
    if isinstance(word, _Word):
        return word.typed
    return f'"{word}"' if MARK in word else shlex.quote(word)
