"""What one task of a job has."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import dataclass

from autofit.hardware import gpus
from autofit.hardware.gpus import Gpu
from autofit.hardware.host import HostMemory


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    gpus: list[Gpu] | None
    host_bytes: int  # shared by the tasks that have the same name

    @staticmethod
    def here(environment: Mapping[str, str]) -> Node:
        name = environment.get("SLURMD_NODENAME") or socket.gethostname()
        return Node(name=name, gpus=gpus.visible(environment), host_bytes=HostMemory(environment).limit_bytes)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
