"""A list of command-line words that is edited in place. Dashes and underscores in a flag's name are alike."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass


def canonical(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][\w.-]*(=|$)", word))


@dataclass(frozen=True)
class Use:
    """One appearance of a flag."""

    index: int
    name: str  # as typed
    value: str | None
    joined: bool = False  # --name=value

    @property
    def span(self) -> slice:
        length = 1 if self.joined or self.value is None else 2
        return slice(self.index, self.index + length)


class Argv:
    """Words of a command line."""

    def __init__(self, words: Iterable[str], valueless: Iterable[str] = ()) -> None:
        self.words = list(words)
        self.valueless = {canonical(name) for name in valueless}

    def uses(self) -> Iterator[Use]:
        for index, word in enumerate(self.words):
            if word == "--":
                return
            if is_flag(word):
                name, equals, value = word.partition("=")
                after = self.words[index + 1] if index + 1 < len(self.words) else "--"
                if equals:
                    yield Use(index, name, value, joined=True)
                elif canonical(name) in self.valueless or after == "--" or is_flag(after):
                    yield Use(index, name, None)
                else:
                    yield Use(index, name, after)

    def positionals(self) -> list[int]:
        taken = {index for use in self.uses() for index in range(use.index, use.span.stop)}
        return [index for index in range(len(self.words)) if index not in taken]

    def find(self, *names: str) -> Use | None:
        """The last use of a flag with any of these names, which is the one that counts."""
        wanted = set(map(canonical, names))
        return next((use for use in reversed(list(self.uses())) if canonical(use.name) in wanted), None)

    def get(self, *names: str) -> str | None:
        use = self.find(*names)
        return use.value if use else None

    def set(self, name: str, value: str | None) -> None:
        """None gives the flag alone."""
        use = self.find(name)
        if use is None:
            end = self.words.index("--") if "--" in self.words else len(self.words)
            self.words[end:end] = [name] if value is None else [name, value]
        elif value is not None and use.joined:
            self.words[use.index] = f"{use.name}={value}"
        else:
            self.words[use.span] = [use.name] if value is None else [use.name, value]

    def update(self, **values: str | None) -> None:
        """Sets --NAME for each value that is not None."""
        for name, value in values.items():
            if value is not None:
                self.set(f"--{name}", value)

    def remove(self, *names: str) -> None:
        # By one parse: after a deletion, a bare flag would take the next word for its value.
        for use in reversed(list(self.uses())):
            if canonical(use.name) in map(canonical, names):
                del self.words[use.span]

    def take_out(self, names: Collection[str]) -> list[str]:
        """Removes these flags with their values, and gives them."""
        taken = [word for use in self.uses() if canonical(use.name) in names for word in self.words[use.span]]
        self.remove(*names)
        return taken
