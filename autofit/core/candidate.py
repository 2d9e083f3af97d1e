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
        super().__init__(_ALWAYS_STORED | dict(values, **more))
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

    @property
    def samples_per_rank(self) -> int:
        """In one update."""
        return self.micro_batch * self.accumulation


_ALWAYS_STORED: Values = {knob: vars(Candidate)[knob] for knob in Candidate.__annotations__}
