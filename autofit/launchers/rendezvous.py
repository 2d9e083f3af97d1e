"""How the launchers on a job's nodes find each other."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

MARK = "\0"  # no argument or variable can hold it, so no user's text is ever taken for a reference


def reference(variable: str) -> str:
    """Stands for a variable that run.sh reads when it runs."""
    return f"{MARK}{variable}{MARK}"


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """Where a job's launchers meet, and which of them this is. What is None is not stated, and is left so."""

    launchers: int = 1  # one for each node, or each rank where the command is a bare interpreter
    rank: str | None = None  # this launcher's
    address: str | None = None
    port: str | None = None
    run_id: str | None = None
    local_rank: str | None = None  # of a bare interpreter
    ranks_itself: bool = False  # the rendezvous or the script deals out the ranks, whatever `rank` says
    hosts: tuple[str, ...] = ()  # on which the command would itself start the other launchers

    def afresh(self, port: int) -> Rendezvous:
        """For one trial."""
        run_id = self.run_id and f"{self.run_id}-{port}"
        return dataclasses.replace(self, port=self.port and str(port), run_id=run_id)

    def anywhere(self, local_ranks_differ: bool = False) -> Rendezvous:
        """For any allocation."""
        return dataclasses.replace(
            self,
            rank=self.rank and reference("NODE_RANK"),
            address=self.address and reference("MASTER_ADDR"),
            port=self.port and reference("MASTER_PORT"),
            run_id=self.run_id and reference("JOB_ID"),
            local_rank=reference("LOCAL_RANK") if local_ranks_differ else self.local_rank,
        )

    @property
    def is_for_anywhere(self) -> bool:
        return MARK in (self.address or "")
