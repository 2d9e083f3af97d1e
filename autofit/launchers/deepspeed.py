"""The `deepspeed` launcher."""

from __future__ import annotations

from collections.abc import Iterator

from autofit.config.diagnostics import Diagnostic
from autofit.config.editor import JobEditor
from autofit.config.refs import FlagRef, whole_number
from autofit.core.errors import OutOfScopeError
from autofit.launchers import hostfile
from autofit.launchers.base import Launcher
from autofit.launchers.rendezvous import Rendezvous

_CHOOSERS = ("--num_gpus", "--num_accelerators", "--num_nodes", "--include", "--exclude", "-i", "-e")


def _option(editor: JobEditor, *names: str) -> str:
    return next(filter(None, map(editor.options.get, names)), "")


def _cards(editor: JobEditor) -> dict[str, list[int]]:
    """By host, for a job on several. Empty for a job on one."""
    slots = hostfile.read(_option(editor, "--hostfile", "-H") or hostfile.DEFAULT)
    if len(slots) < 2:
        return {}
    cards = hostfile.chosen(slots, _option(editor, "--include", "-i"), _option(editor, "--exclude", "-e"))
    nodes, gpus = (whole_number(_option(editor, *names)) for names in (["--num_nodes"], _CHOOSERS[:2]))
    cards = {host: list(range(gpus)) if gpus else own for host, own in list(cards.items())[: nodes or None]}
    return cards if len(cards) > 1 else {}


def _lacks_no_ssh(editor: JobEditor) -> bool:
    """Before 0.14.5, DeepSpeed takes --no_ssh as short for --no_ssh_check, and refuses --node_rank."""
    return editor.installed.lacks("deepspeed/launcher/runner.py", '"--no_ssh"')


class DeepSpeed(Launcher):
    names = (("deepspeed",), ("ds",))
    modules = ("deepspeed.launcher.runner",)
    valueless = (
        *("-h", "--help", "--module", "--no_python", "--no_local_rank", "--no_ssh", "--no_ssh_check", "--force_multi"),
        *("--save_pid", "--elastic_training", "--bind_cores_to_rank", "-q", "--quiet"),
    )
    telltale = ("num_gpus", "num_nodes", "hostfile", "no_ssh")
    naming_nodes = ("hostfile", "H", "include", "i", "exclude", "e")

    def review(self, editor: JobEditor) -> Iterator[Diagnostic]:
        chooser = next(filter(editor.options.find, _CHOOSERS), None)
        if chooser and (visible := editor.environment.get("CUDA_VISIBLE_DEVICES")):
            message = f"with {chooser}, deepspeed discards CUDA_VISIBLE_DEVICES={visible} and counts cards from 0"
            yield Diagnostic(message, f"drop {chooser} to train on the visible cards.", is_fault=False)
        is_unranked = editor.options.find("--no_ssh") and _cards(editor) and not editor.options.find("--node_rank")
        if is_unranked and not _lacks_no_ssh(editor):
            yield Diagnostic("deepspeed --no_ssh has no --node_rank", "give each node its line's number, from 0.")

    def world_size(self, editor: JobEditor, gpus: int | None) -> int | None:
        if cards := _cards(editor):
            return sum(map(len, cards.values()))
        if included := _option(editor, "--include", "-i"):
            slots = included.partition(":")[2]
            return len(slots.split(",")) if slots else gpus
        if _option(editor, "--exclude", "-e"):
            return None
        return whole_number(_option(editor, *_CHOOSERS[:2])) or gpus or None

    def rendezvous(self, editor: JobEditor) -> Rendezvous:
        hosts, address, port = (
            tuple(_cards(editor)),
            editor.options.get("master_addr"),
            editor.options.get("master_port"),
        )
        if not hosts:
            return Rendezvous(address=address, port=port)
        if _lacks_no_ssh(editor):
            raise OutOfScopeError(
                f"trials on several nodes need --no_ssh, which {editor.installed.named('deepspeed')} lacks; "
                'pip install "deepspeed>=0.14.5", or start the job with torchrun'
            )
        return Rendezvous(
            launchers=len(hosts),
            rank=editor.options.get("--node_rank") or "0",
            address=address or hosts[0],
            port=port or "29500",
            hosts=() if editor.options.find("--no_ssh") else hosts,
        )

    def join(self, editor: JobEditor, rendezvous: Rendezvous) -> None:
        options, cards = editor.options, list(_cards(editor).values())
        stated = {"--node_rank": rendezvous.rank, "--master_addr": rendezvous.address, "--master_port": rendezvous.port}
        for name, value in stated.items():
            if value is not None:
                options.set(name, value)
        if not cards:
            return
        # With MPI's launchers the script gets no --local_rank, and may not know that flag.
        if not options.find("--no_ssh") and (options.get("--launcher") or "pdsh").lower() != "pdsh":
            options.set("--no_local_rank", None)
        options.set("--no_ssh", None)
        hostfile.carry_variables(editor)
        if editor.folder is None:
            return
        # Without ssh the names are mere labels, so the written hostfile holds for any nodes.
        for name in (*_CHOOSERS, "-H"):
            options.remove(name)
        lines = "".join(f"node{index} slots={own[-1] + 1}\n" for index, own in enumerate(cards))
        editor.add_file("hostfile", lines, FlagRef(options, "--hostfile"))
        if any(own[-1] + 1 != len(own) for own in cards):
            options.set("--include", "@".join(f"node{at}:{','.join(map(str, own))}" for at, own in enumerate(cards)))

    def bind(self, editor: JobEditor, port: int) -> None:
        editor.options.set("--master_port", str(port))
