"""The values that a knob can take: a few named choices, or whole numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autofit.core.candidate import Value
from autofit.core.errors import UsageError, choices_hint
from autofit.core.problem import Problem


class Choices:
    """Named values, from the one that takes the most memory to the one that takes the least."""

    is_searched = True

    def __init__(self, *values: str, leaner: Sequence[tuple[str, ...]] | None = None) -> None:
        """Where only some values compare in memory, `leaner` has each chain of them in that order."""
        self.values = values
        self._chains = [values] if leaner is None else leaner

    def parse(self, name: str, text: str) -> str:
        word = text.strip().lower()
        if word not in self.values:
            raise UsageError(f"{name} has no value {text!r}", choices_hint(word, self.values))
        return word

    def to_search(self, own: Value, problem: Problem) -> Sequence[Value]:
        """A job with a value that autofit does not know, such as another attention kernel, keeps it."""
        return self.values if own in self.values else [own]

    def takes_more_memory(self, value: Value, other: Value) -> bool:
        return any(value in chain and other in chain[chain.index(value) + 1 :] for chain in self._chains)


@dataclass(frozen=True, kw_only=True)
class Numbers:
    """Whole numbers."""

    least: int = 1
    # The numbers to try beside the job's own. Without it, the search has code of its own for this knob.
    to_try: Callable[[Problem], Sequence[int]] | None = None
    memory: int = 0  # 1 if a larger number takes more device memory, -1 if it takes less, and 0 if neither is sure

    @property
    def is_searched(self) -> bool:
        return self.to_try is not None

    def parse(self, name: str, text: str) -> int:
        word = text.strip()
        if not (word.isascii() and word.isdigit() and len(word) < 10 and int(word) >= self.least):
            bound = "above 0" if self.least == 1 else f"of {self.least} or more"
            raise UsageError(f"{name} cannot be {text!r}", f"give a whole number {bound}.")
        return int(word)

    def to_search(self, own: Value, problem: Problem) -> Sequence[Value]:
        others = self.to_try(problem) if self.to_try else ()
        return list(dict.fromkeys([own, *others]))

    def takes_more_memory(self, value: Value, other: Value) -> bool:
        """None is taken for no limit."""
        first, second = (float("inf") if number is None else int(number) for number in (value, other))
        return value != other and (first - second) * self.memory > 0
