"""A bare interpreter: one process, which may be one rank of many."""

from __future__ import annotations

from autofit.config.editor import JobEditor
from autofit.config.refs import whole_number
from autofit.hardware import slurm
from autofit.launchers.base import Launcher, is_python, join_by_variables, python_options_end
from autofit.launchers.rendezvous import Rendezvous, text


class Python(Launcher):
    valueless = ("-m",)

    def named_by(self, command: list[str]) -> int:
        end = python_options_end(command)
        return end if is_python(command[0]) and command[end : end + 1] != ["-c"] else 0

    def world_size(self, editor: JobEditor, gpus: int | None) -> int | None:
        return self.rendezvous(editor).launchers

    def rendezvous(self, editor: JobEditor) -> Rendezvous:
        """Under srun, a script may make its own variables from SLURM's."""
        environment = editor.environment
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

    def join(self, editor: JobEditor, rendezvous: Rendezvous) -> None:
        if rendezvous.launchers == 1:
            return
        ranks = {"RANK": rendezvous.rank, "LOCAL_RANK": rendezvous.local_rank}
        sizes = {name: editor.environment.get(name) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")}
        if rendezvous.port != editor.environment.get("MASTER_PORT"):  # torchrun's store is not on this port
            editor.environment.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        join_by_variables(editor, {**ranks, **sizes, "MASTER_ADDR": rendezvous.address, "MASTER_PORT": rendezvous.port})

    def bind(self, editor: JobEditor, port: int) -> None:
        if "MASTER_PORT" in editor.environment:
            editor.environment["MASTER_PORT"] = str(port)

    def provide_process_group(self, editor: JobEditor, ranks: int) -> None:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        for name, value in alone.items() if ranks == 1 else ():
            editor.environment.setdefault(name, value)
