"""How a search ended."""

import enum
from dataclasses import dataclass, field

from autofit.core.result import LeftOut
from autofit.core.trial import Outcome, Trial


@dataclass(frozen=True)
class Objection:
    """Why the split stays."""

    cause: str
    cure: str
    is_shown: bool = True  # False: the training may be the same, but nothing shows it


class Foregone(enum.Enum):
    """A way to more speed that is never searched, since it changes the training."""

    PACKING = enum.auto()
    GROUPING = enum.auto()
    TF32 = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Answer:
    """The winner's confirmation, if there is one, and what the result must say beside it."""

    confirmed: Trial | None = None
    permitted: bool = True  # False: it changes the training in a way that was not allowed
    gradients_agree: bool = False
    speedup: float | None = None
    ties: int = 0
    may_fragment: bool = False
    foregone: dict[Foregone, float] = field(default_factory=dict)  # with the predicted factor on the speed
    split_objection: Objection | None = None
    split_held: bool = False  # for that objection
    own_stop: int | None = None  # updates under the job's own split
    left_out: dict[LeftOut, str] = field(default_factory=dict)  # with the reason
    notable: tuple[LeftOut, ...] = ()  # of those, what a user would have expected to be searched
    unconfirmed_gain: Outcome | None = None  # it led the sweep, but its confirmation was no faster than the job
    stopped_by: Outcome | None = None  # a failure that no config caused, and that came twice
    unfinished: bool = False  # the time ran out first
    not_worth_more: bool = False  # the job is too short for a launch that it would otherwise have got

    @property
    def split_matters(self) -> str | None:
        """How another split was seen to change the training."""
        return self.split_objection.cause if self.split_objection and self.split_objection.is_shown else None
