"""The `deepspeed` launcher."""

from collections.abc import Iterator

from autofit.config.diagnostics import Diagnostic
from autofit.config.refs import FlagRef, whole_number
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.launchers import allocation, hostfile
from autofit.launchers.base import Launcher, NodeSettings, Placement, Rendezvous, Shape

_GPU_COUNT = ("--num_gpus", "--num_accelerators")
_CHOOSERS = (*_GPU_COUNT, "--num_nodes", "--include", "--exclude", "-i", "-e")
_NODE_OPTIONS = (
    *(*_CHOOSERS, "--hostfile", "-H", "--no_ssh", "--node_rank", "--master_addr", "--master_port"),
    *("--launcher", "--launcher_args", "--ssh_port", "--force_multi"),
)


class DeepSpeed(Launcher):
    names = ("deepspeed", "ds")
    modules = ("deepspeed.launcher.runner",)
    valueless = (
        *("-h", "--help", "--module", "--no_python", "--no_local_rank", "--no_ssh", "--no_ssh_check", "--force_multi"),
        *("--save_pid", "--elastic_training", "--bind_cores_to_rank", "-q", "--quiet"),
    )
    launcher_only = ("num_gpus", "num_nodes", "hostfile", "no_ssh")
    node_specific = ("hostfile", "H", "include", "i", "exclude", "e")

    def _gpus_by_host(self) -> dict[str, list[int]]:
        """Empty for a job on one host."""
        slots = hostfile.read(self.options.get("--hostfile", "-H") or hostfile.DEFAULT)
        if len(slots) < 2:
            return {}
        chosen = hostfile.chosen(slots, self.options.get("--include", "-i"), self.options.get("--exclude", "-e"))
        hosts = list(chosen)[: whole_number(self.options.get("--num_nodes")) or None]
        counted = list(range(whole_number(self.options.get(*_GPU_COUNT)) or 0))
        return {host: counted or chosen[host] for host in hosts if len(hosts) > 1}

    def _lacks_no_ssh(self) -> bool:
        """Before 0.14.5, DeepSpeed takes --no_ssh as short for --no_ssh_check, and refuses --node_rank."""
        return self.editor.installed.lacks("deepspeed/launcher/runner.py", '"--no_ssh"')

    def review(self) -> Iterator[Diagnostic]:
        chooser = next(filter(self.options.find, _CHOOSERS), None)
        if chooser and (visible := self.environment.get("CUDA_VISIBLE_DEVICES")):
            message = f"with {chooser}, deepspeed discards CUDA_VISIBLE_DEVICES={visible} and counts cards from 0"
            yield Diagnostic(message, f"drop {chooser} to train on the visible cards.", is_fault=False)
        is_unranked = self.options.find("--no_ssh") and self._gpus_by_host() and not self.options.find("--node_rank")
        if is_unranked and not self._lacks_no_ssh():
            yield Diagnostic("deepspeed --no_ssh has no --node_rank", "give each node its line's number, from 0.")
        yield from super().review()

    def world_size(self, gpus: int | None) -> int | None:
        if by_host := self._gpus_by_host():
            return sum(map(len, by_host.values()))
        if included := self.options.get("--include", "-i"):
            slots = included.partition(":")[2]
            return len(slots.split(",")) if slots else gpus
        if self.options.get("--exclude", "-e"):
            return None
        return whole_number(self.options.get(*_GPU_COUNT)) or gpus or None

    def rendezvous(self) -> Rendezvous:
        hosts = tuple(self._gpus_by_host())
        if not hosts:
            return Rendezvous(address=self.options.get("--master_addr"), port=self.options.get("--master_port"))
        if self._lacks_no_ssh():
            raise OutOfScopeError(
                f"trials on several nodes need --no_ssh, which {self.editor.installed.named('deepspeed')} lacks; "
                'pip install "deepspeed>=0.14.5", or start the job with torchrun'
            )
        return Rendezvous(
            launchers=len(hosts),
            rank=self.options.get("--node_rank") or "0",
            address=self.options.get("--master_addr") or hosts[0],
            port=self.options.get("--master_port") or "29500",
            hosts=() if self.options.find("--no_ssh") else hosts,
        )

    def apply(self, placement: Placement) -> None:
        if rendezvous := placement.rendezvous:
            self.options.update(node_rank=rendezvous.rank, master_addr=rendezvous.address, master_port=rendezvous.port)
            if by_host := self._gpus_by_host():
                self._leave_out_ssh(list(by_host.values()))
        if placement.port:
            self.options.set("--master_port", str(placement.port))

    def _leave_out_ssh(self, gpus_by_node: list[list[int]]) -> None:
        # With MPI's launchers the script gets no --local_rank, and may not know that flag.
        if not self.options.find("--no_ssh") and (self.options.get("--launcher") or "pdsh").lower() != "pdsh":
            self.options.set("--no_local_rank", None)
        self.options.set("--no_ssh", None)
        hostfile.carry_variables(self.editor)
        if self.editor.folder is None:
            return
        # Without ssh the names are mere labels, so the written hostfile holds for any nodes.
        self.options.remove(*_CHOOSERS, "-H")
        nodes = {f"node{index}": gpus for index, gpus in enumerate(gpus_by_node)}
        lines = "".join(f"{node} slots={gpus[-1] + 1}\n" for node, gpus in nodes.items())
        self.editor.add_file("hostfile", lines, FlagRef(self.options, "--hostfile"))
        if any(gpus[-1] + 1 != len(gpus) for gpus in gpus_by_node):
            included = (f"{node}:{','.join(map(str, gpus))}" for node, gpus in nodes.items())
            self.options.set("--include", "@".join(included))

    def stated_shape(self) -> Shape:
        if by_host := self._gpus_by_host():
            return Shape(nodes=len(by_host), gpus_per_node=min(map(len, by_host.values())) or None)
        return Shape(nodes=whole_number(self.options.get("--num_nodes")) or None, gpus_per_node=self.world_size(None))

    def node_settings(self, shape: Shape) -> NodeSettings:
        if shape.nodes == 1:  # it takes every GPU by itself
            return NodeSettings(replaced=_NODE_OPTIONS)
        if self._lacks_no_ssh():
            message = f"{self.editor.installed.named('deepspeed')} lacks --no_ssh, by which srun starts it on each node"
            raise UsageError(message, 'pip install "deepspeed>=0.14.5", or start the job with torchrun.')
        options = ["--hostfile", allocation.HOSTFILE, "--no_ssh", "--node_rank", allocation.NODE_RANK]
        if (self.options.get("--launcher") or "pdsh").lower() != "pdsh":  # see _leave_out_ssh
            options.append("--no_local_rank")
        options += ["--master_addr", allocation.ADDRESS, "--master_port", allocation.PORT]
        return NodeSettings(replaced=_NODE_OPTIONS, options=tuple(options))
