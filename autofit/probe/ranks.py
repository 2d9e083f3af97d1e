"""Keeping the ranks' decisions the same: one that takes a step alone waits for ever."""

from __future__ import annotations

import array
import contextlib

import torch
import torch.distributed as dist

from .session import Session

_PIECE = 8192  # numbers: too few to show in a peak


def _joined() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def rank() -> int:
    return int(dist.get_rank()) if _joined() else 0


def world_size() -> int:
    return int(dist.get_world_size()) if _joined() else 1


def data_rank(session: Session) -> int:
    """The ranks of a ring are neighbours, and count as one."""
    return rank() // session.ring_ranks


def data_ranks(session: Session) -> int:
    return world_size() // session.ring_ranks


def count_collectives() -> int:
    """Those that all ranks have made together so far. 0 where the backend does not count them."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return int(dist.group.WORLD._get_sequence_number_for_group())
    return 0


def largest(session: Session, *values: float) -> list[float]:
    """Each value's maximum over the ranks."""
    if world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device=session.meter.device)
    dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
    return list(tensor.tolist())


def total(session: Session, value: int) -> int:
    if world_size() == 1:
        return value
    tensor = torch.tensor([value], dtype=torch.int64, device=session.meter.device)
    dist.all_reduce(tensor)
    return int(tensor.item())


def barrier(session: Session) -> None:
    largest(session, 0)


def from_first(session: Session, numbers: array.array[int]) -> array.array[int]:
    """Rank 0's, on every rank."""
    if world_size() == 1:
        return numbers
    if rank() != 0:
        numbers = array.array("q")
    count = int(largest(session, len(numbers))[0])
    copy = array.array("q")
    for start in range(0, count, _PIECE):
        piece = numbers[start : start + _PIECE].tolist() or [0] * min(_PIECE, count - start)
        tensor = torch.tensor(piece, dtype=torch.int64, device=session.meter.device)
        dist.broadcast(tensor, 0)
        copy.extend(tensor.tolist())
    return copy
