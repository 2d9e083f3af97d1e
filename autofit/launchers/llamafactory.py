"""`llamafactory-cli train`. With several GPUs it starts torchrun, which is set up by variables."""

from __future__ import annotations

from collections.abc import Mapping

from autofit.config.editor import JobEditor
from autofit.config.installed import Installed
from autofit.config.refs import whole_number
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.launchers.base import Launcher, join_by_variables
from autofit.launchers.command import Command, program_length
from autofit.launchers.rendezvous import Rendezvous, text
from autofit.launchers.torchrun import node_count


def is_enabled(environment: Mapping[str, str], name: str, default: str = "0") -> bool:
    return environment.get(name, default).lower() in ("true", "y", "1")


class _ByVariables(Launcher):
    def world_size(self, editor: JobEditor, gpus: int | None) -> int | None:
        if is_enabled(editor.environment, "FORCE_TORCHRUN") or (gpus or 0) > 1:
            each = whole_number(editor.environment.get("NPROC_PER_NODE")) or gpus
            return each * self.rendezvous(editor).launchers if each else None
        return None if gpus is None else 1

    def hold_world_size(self, editor: JobEditor, ranks: int) -> None:
        editor.environment.setdefault("NPROC_PER_NODE", str(ranks // self.rendezvous(editor).launchers))

    def rendezvous(self, editor: JobEditor) -> Rendezvous:
        environment = editor.environment
        run_id, bounds = text(environment.get("RDZV_ID")), [environment.get(f"{end}_NNODES") for end in ("MIN", "MAX")]
        count = node_count(":".join(map(str, bounds)) if run_id and all(bounds) else environment.get("NNODES", "1"))
        if count == 1:
            return Rendezvous()
        if "MASTER_PORT" not in environment:
            raise UsageError("without MASTER_PORT, LLaMA-Factory picks another port on each node", "export one.")
        return Rendezvous(
            launchers=count,
            rank=environment.get("NODE_RANK", "0"),
            address=environment.get("MASTER_ADDR", "127.0.0.1"),
            port=environment["MASTER_PORT"],
            run_id=run_id,
            ranks_itself=run_id is not None,
        )

    def join(self, editor: JobEditor, rendezvous: Rendezvous) -> None:
        if rendezvous.launchers > 1:
            where = {"MASTER_ADDR": rendezvous.address, "MASTER_PORT": rendezvous.port, "RDZV_ID": rendezvous.run_id}
            join_by_variables(editor, {"NNODES": str(rendezvous.launchers), "NODE_RANK": rendezvous.rank, **where})

    def bind(self, editor: JobEditor, port: int) -> None:
        editor.environment["MASTER_PORT"] = str(port)

    def provide_process_group(self, editor: JobEditor, ranks: int) -> None:
        if ranks == 1 and not is_enabled(editor.environment, "FORCE_TORCHRUN"):
            editor.environment.update(FORCE_TORCHRUN="1", OPTIM_TORCH="0")  # the allocator stays as it was


class LlamaFactoryCommand(Command):
    framework = "llamafactory"

    @classmethod
    def read(cls, words: list[str], environment: Mapping[str, str], installed: Installed) -> Command | None:
        named = program_length(words, ("llamafactory-cli", "lmf"), "llamafactory.cli")
        if named and words[named : named + 1] != ["train"]:
            raise OutOfScopeError("of LLaMA-Factory's commands, only train can be tuned")
        return cls(_ByVariables(), words[:named], [], "train", words[named + 1 :]) if named else None

    def join(self, options: list[str], arguments: list[str]) -> list[str]:
        # It joins its arguments with spaces, and splits them again for torchrun.
        if spaced := next((word for word in arguments if word not in self.arguments and word.split() != [word]), None):
            hint = "give --out a folder inside the working folder, or one without spaces."
            raise UsageError(f"llamafactory-cli would split {spaced!r} at its spaces", hint)
        return super().join(options, arguments)

    def claim_allocator(self, editor: JobEditor, ranks: int) -> None:
        environment = editor.environment
        starts_torchrun = ranks > 1 or is_enabled(environment, "FORCE_TORCHRUN")
        if starts_torchrun and is_enabled(environment, "OPTIM_TORCH", "1"):  # it overwrites the user's own
            environment.update(
                OPTIM_TORCH="0", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True", TORCH_NCCL_AVOID_RECORD_STREAMS="1"
            )
