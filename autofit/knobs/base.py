"""What a knob's file declares."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from autofit.core.candidate import Candidate, Value
from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.knobs.domains import Choices, Numbers
from autofit.knobs.spelling import Spelling


class Scope(enum.Enum):
    """What it takes to try another value."""

    PROCESS = enum.auto()  # a new launch
    LOADED_MODEL = enum.auto()  # the probe switches it within a launch, and needs code for that


class Effect(enum.Enum):
    """What a knob does to the training."""

    NONE = enum.auto()
    NUMERICS = enum.auto()  # the same mathematics by other code, so the gradients are compared
    TRAINING = enum.auto()  # it changes what is learned, so it needs --allow


@dataclass(frozen=True, kw_only=True)
class Harm:
    """What a knob that changes the training costs the user."""

    rank: int  # the search gives up knobs of a low rank first
    describe: Callable[[Value, Facts, Facts], str]  # from the value, the job's own facts, and those under that value
    competes_on_speed: bool = False  # once allowed, it may change for speed, and not only to make the job fit


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What the search should expect of a knob before it has measured it."""

    acts_at_load: bool = False  # on the memory that loading and saving take
    acts_on_device: bool = True  # on its memory at all
    speed_doubt: float = 0.03  # how far a value's effect on the speed may be from the predicted, as a share


@dataclass(frozen=True)
class Rule:
    """A combination of values that is not worth a trial. Each knob and each engine lists its own."""

    # A candidate that keeps the job's own values of these is never ruled out. Of its other values, `forbids` may read
    # only the sharding: the rule is applied as soon as these are chosen.
    knobs: tuple[str, ...]
    forbids: Callable[[Candidate, Problem], object]
    reason: str  # for the user, with what would bring it back; it may name fields of {constraints}
    # The combination runs, but is pointless or trains otherwise. Pinning one of its knobs lets a trial have the say.
    advisory: bool = False
    has_cure: bool = False  # the reason names one, so it is given only if no other rule would still forbid

    def applies(self, candidate: Candidate, problem: Problem) -> bool:
        changed = [knob for knob in self.knobs if candidate[knob] != problem.given[knob]]
        if not changed or not self.forbids(candidate, problem):
            return False
        is_pinned = any(knob in problem.options.pins for knob in changed)
        return not (self.advisory and is_pinned)


@dataclass(frozen=True, kw_only=True, eq=False)
class Knob:
    """One setting that autofit tunes."""

    name: str
    domain: Choices | Numbers
    default: Value = None  # of a job that does not set it, unless a launch shows another
    scope: Scope = Scope.PROCESS
    needs_process: tuple[str, ...] = ()  # values that need a new launch, whatever the scope
    effect: Effect = Effect.NONE
    harm: Harm | None = None
    cost: Cost = field(default_factory=Cost)
    packages: Mapping[str, str] = field(default_factory=dict)  # the package that a value needs
    needs_gpu: tuple[str, ...] = ()  # values that a job on the CPU cannot change to
    rules: tuple[Rule, ...] = ()
    companions: Mapping[str, Value] = field(default_factory=dict)  # that it usually needs of other knobs
    changes_batches: bool = False  # so that only gradients on samples of unequal length tell whether it trains alike
    may_change_on_resume: bool = True
    # How scripts usually take it, Trainer's names first. Empty for a knob that is set through an engine or a variable.
    spellings: tuple[Spelling, ...] = ()
    likely_names: str | None = None  # a pattern for a script that has none of those names; a trial has the last word
    variable: str | None = None  # that a script can read it from, if it fixes the knob in its code

    def __post_init__(self) -> None:
        if self.changes_training != (self.harm is not None):
            raise ValueError(f"{self.name}: a knob has a harm exactly if its effect is on the training")

    @property
    def changes_training(self) -> bool:
        return self.effect is Effect.TRAINING

    @property
    def choices(self) -> tuple[str, ...]:
        """Empty for a number."""
        return self.domain.values if isinstance(self.domain, Choices) else ()

    @property
    def is_blamed_whole(self) -> bool:
        """Whether one value that fails a guard condemns all but the job's own: a number with too many to try each."""
        return isinstance(self.domain, Numbers) and (self.changes_training or not self.domain.is_searched)

    def parse(self, text: str) -> int | str:
        return self.domain.parse(self.name, text)

    def fixed_by_launch(self, value: Value) -> Value:
        """The value, or None if a launch could change it as it runs."""
        return value if self.scope is Scope.PROCESS or value in self.needs_process else None

    def values_to_search(self, problem: Problem) -> Sequence[Value]:
        """The pinned values, if there are any. The training is changed only towards less memory."""
        own = problem.given[self.name]
        if pinned := problem.options.pins.get(self.name):
            return pinned
        values = self.domain.to_search(own, problem)
        if self.changes_training:
            return [value for value in values if not self.domain.takes_more_memory(value, own)]
        return values
