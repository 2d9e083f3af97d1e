"""A bare interpreter: one process, which may be one rank of many."""

from autofit.config.refs import whole_number
from autofit.hardware import slurm
from autofit.launchers import allocation
from autofit.launchers.base import Launcher, NodeSettings, Placement, Rendezvous, Shape, is_python, python_options_end

_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


class Python(Launcher):
    valueless = ("-m",)
    starts_ranks = False

    @classmethod
    def name_length(cls, words: list[str]) -> int:
        end = python_options_end(words)
        return end if is_python(words[0]) and words[end : end + 1] != ["-c"] else 0

    def world_size(self, gpus: int | None) -> int | None:
        return self.rendezvous().launchers

    def rendezvous(self) -> Rendezvous:
        """Under srun, a script may make its own variables from SLURM's."""
        count = whole_number(self.environment.get("WORLD_SIZE")) or slurm.step_tasks(self.environment)
        if count == 1:
            return Rendezvous()
        return Rendezvous(
            launchers=count,
            rank=self.environment.get("RANK") or None,
            local_rank=self.environment.get("LOCAL_RANK") or None,
            address=self.environment.get("MASTER_ADDR") or None,
            port=self.environment.get("MASTER_PORT") or None,
            ranks_itself="RANK" not in self.environment,
        )

    def apply(self, placement: Placement) -> None:
        if placement.process_group_ranks == 1:
            self.environment |= _ALONE | self.environment
        rendezvous = placement.rendezvous
        if rendezvous and rendezvous.launchers > 1:
            if rendezvous.port != self.environment.get("MASTER_PORT"):  # torchrun's store is not on this port
                self.environment.pop("TORCHELASTIC_USE_AGENT_STORE", None)
            self.editor.export(RANK=rendezvous.rank, LOCAL_RANK=rendezvous.local_rank)
            self.editor.export(**{name: self.environment.get(name) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")})
            self.editor.export(MASTER_ADDR=rendezvous.address, MASTER_PORT=rendezvous.port)
        if placement.port and "MASTER_PORT" in self.environment:
            self.environment["MASTER_PORT"] = str(placement.port)

    def node_settings(self, shape: Shape) -> NodeSettings:
        return NodeSettings(variables=allocation.RANK_VARIABLES)
