"""A bare interpreter: one process, which may be one rank of many."""

from __future__ import annotations

from autofit.hardware import slurm
from autofit.job.draft import Draft
from autofit.job.launchers.base import Launcher, is_python, join_by_variables, python_options_end
from autofit.job.places import whole_number
from autofit.job.rendezvous import Rendezvous, text


class Python(Launcher):
    valueless = ("-m",)

    def named_by(self, command: list[str]) -> int:
        end = python_options_end(command)
        return end if is_python(command[0]) and command[end : end + 1] != ["-c"] else 0

    def world_size(self, draft: Draft, gpus: int | None) -> int | None:
        return self.rendezvous(draft).launchers

    def rendezvous(self, draft: Draft) -> Rendezvous:
        """Under srun, a script may make its own variables from SLURM's."""
        environment = draft.environment
        count = whole_number(environment.get("WORLD_SIZE")) or slurm.step_tasks(environment)
        if count == 1:
            return Rendezvous()
        return Rendezvous(
            launchers=count,
            rank=text(environment.get("RANK")),
            local_rank=text(environment.get("LOCAL_RANK")),
            address=text(environment.get("MASTER_ADDR")),
            port=text(environment.get("MASTER_PORT")),
            ranks_itself="RANK" not in environment,
        )

    def join(self, draft: Draft, rendezvous: Rendezvous) -> None:
        if rendezvous.launchers == 1:
            return
        ranks = {"RANK": rendezvous.rank, "LOCAL_RANK": rendezvous.local_rank}
        sizes = {name: draft.environment.get(name) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")}
        if rendezvous.port != draft.environment.get("MASTER_PORT"):  # torchrun's store is not on this port
            draft.environment.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        join_by_variables(draft, {**ranks, **sizes, "MASTER_ADDR": rendezvous.address, "MASTER_PORT": rendezvous.port})

    def bind(self, draft: Draft, port: int) -> None:
        if "MASTER_PORT" in draft.environment:
            draft.environment["MASTER_PORT"] = str(port)

    def provide_process_group(self, draft: Draft, ranks: int) -> None:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        for name, value in alone.items() if ranks == 1 else ():
            draft.environment.setdefault(name, value)
