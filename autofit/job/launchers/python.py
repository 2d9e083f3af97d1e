"""A bare interpreter: one process."""

from __future__ import annotations

from autofit.job.draft import Draft
from autofit.job.launchers.base import Launcher, is_python, python_options_end
from autofit.job.places import whole_number


class Python(Launcher):
    valueless = ("-m",)

    def named_by(self, command: list[str]) -> int:
        end = python_options_end(command)
        return end if is_python(command[0]) and command[end : end + 1] != ["-c"] else 0

    def world_size(self, draft: Draft, gpus: int | None) -> int | None:
        return 1

    def spans_nodes(self, draft: Draft) -> bool:
        return (whole_number(draft.environment.get("WORLD_SIZE")) or 1) > 1  # one of ranks that something else started

    def bind(self, draft: Draft, port: int) -> None:
        if "MASTER_PORT" in draft.environment:
            draft.environment["MASTER_PORT"] = str(port)

    def provide_process_group(self, draft: Draft, ranks: int) -> None:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        for name, value in alone.items():
            draft.environment.setdefault(name, value)
