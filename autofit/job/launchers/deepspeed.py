"""The `deepspeed` launcher."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from autofit.job.draft import Draft
from autofit.job.launchers.base import Launcher
from autofit.job.places import whole_number
from autofit.job.remarks import Remark


class DeepSpeed(Launcher):
    names = (("deepspeed",), ("ds",))
    modules = ("deepspeed.launcher.runner",)
    valueless = (
        *("-h", "--help", "--module", "--no_python", "--no_local_rank", "--no_ssh", "--no_ssh_check", "--force_multi"),
        *("--save_pid", "--elastic_training", "--bind_cores_to_rank", "-q", "--quiet"),
    )
    telltale = ("num_gpus", "num_nodes", "hostfile", "no_ssh")

    def review(self, draft: Draft) -> Iterator[Remark]:
        choosers = ("--num_gpus", "--num_nodes", "--include", "--exclude", "-i", "-e")
        chooser = next(filter(draft.options.find, choosers), None)
        if chooser and (visible := draft.environment.get("CUDA_VISIBLE_DEVICES")):
            message = f"with {chooser}, deepspeed discards CUDA_VISIBLE_DEVICES={visible} and counts cards from 0"
            yield Remark(message, f"drop {chooser} to train on the visible cards.", is_fault=False)

    def world_size(self, draft: Draft, gpus: int | None) -> int | None:
        options = draft.options
        if included := options.get("--include") or options.get("-i"):
            slots = included.partition(":")[2]
            return len(slots.split(",")) if slots else gpus
        if options.find("--exclude") or options.find("-e"):
            return None
        return whole_number(options.get("--num_gpus") or options.get("--num_accelerators")) or gpus or None

    def spans_nodes(self, draft: Draft) -> bool:
        if count := whole_number(draft.options.get("--num_nodes")):
            return count > 1
        hosts: list[str] = []
        with contextlib.suppress(OSError):
            hostfile = draft.options.get("--hostfile") or draft.options.get("-H") or "/job/hostfile"
            hosts = [
                line
                for line in Path(hostfile).read_text(errors="replace").splitlines()
                if line.partition("#")[0].strip()
            ]
        return len(hosts) > 1

    def bind(self, draft: Draft, port: int) -> None:
        draft.options.set("--master_port", str(port))
