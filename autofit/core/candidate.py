"""One config of a job: a value for each knob."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NoReturn

Value = int | str | None
Values = dict[str, Value]


class Candidate(dict[str, Value]):
    """A read-only mapping from each knob's name to its value.

    None stands for a knob that the job does not have, such as the cutoff of an image classifier. A new knob needs no
    line here: `candidate["its_name"]` reads it. The attributes are for the knobs that other code reasons about.
    """

    # Every stored result has these, in this order.
    micro_batch: int = 1
    accumulation: int = 1
    checkpointing: str = "off"
    sharding: str = "none"
    offload: str = "none"
    attention: str | None = None
    fused_loss: str = "off"
    allocator: str = "default"
    eval_batch: int | None = None
    quantization: str = "none"
    cutoff: int | None = None
    optimizer: str = "own"
    _hash = 0

    def __init__(self, values: Mapping[str, Value] | Iterable[tuple[str, Value]] = (), /, **more: Value) -> None:
        given = dict(values, **more)
        # A config that lacks a later knob equals one that has None for it.
        super().__init__(_ALWAYS_STORED | {k: v for k, v in given.items() if v is not None or k in _ALWAYS_STORED})
        vars(self).update(self, _hash=hash(frozenset(self.items())))

    def __missing__(self, knob: str) -> None:
        """The result was stored before this knob existed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return self._hash

    def __setitem__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a Candidate is read-only; use replace()")

    __setattr__ = __delitem__ = __ior__ = __setitem__
    update = pop = popitem = setdefault = clear = __setitem__

    def __reduce__(self) -> tuple[type[Candidate], tuple[Values]]:
        return Candidate, (dict(self),)

    def replace(self, **changes: Value) -> Candidate:
        return Candidate(self, **changes)

    def changes_from(self, other: Candidate) -> Values:
        return {knob: value for knob, value in self.items() if value != other[knob]}

    def number(self, knob: str, usual: int) -> int:
        """`usual` is for a result that was stored before the knob existed."""
        value = self[knob]
        return value if isinstance(value, int) else usual

    @property
    def sequence_ranks(self) -> int:
        """The ranks that work on each sequence together."""
        return self.number("sequence_split", 1) * self.number("ulysses_split", 1)

    @property
    def samples_per_rank(self) -> int:
        """That a rank works on in one update, whole or in part."""
        return self.micro_batch * self.accumulation

    @property
    def fetches(self) -> int:
        """The batches that a rank's loader gives for an update. Under Ulysses it goes through the others' as well."""
        return max(self.accumulation // self.number("ulysses_split", 1), 1)

    def has_update_of(self, other: Candidate) -> bool:
        """Whether both have the same global batch."""
        return self.samples_per_rank * other.sequence_ranks == other.samples_per_rank * self.sequence_ranks


_ALWAYS_STORED: Values = {knob: vars(Candidate)[knob] for knob in Candidate.__annotations__}
