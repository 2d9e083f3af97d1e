"""The nodes, GPUs and tasks that sbatch's options come to, and the CPUs and memory that follow from them."""

import re
from dataclasses import dataclass

from autofit.cluster.batch.directives import Directives
from autofit.core.errors import UsageError
from autofit.launchers.base import Shape

CPUS_PER_GPU = 8
MEMORY_PER_GPU_GIB = 60  # a node with 64 GiB for each GPU offers jobs somewhat less
# The templates' lines that `complete` decides on.
DECIDED = ("nodes", "ntasks-per-node", "gres", "cpus-per-task", "mem")
_TASK_OPTIONS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu")
_ONE_TASK_HINT = "leave it out; the launcher starts a process for each GPU by itself."


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a script asks for."""

    directives: Directives
    nodes: int | None  # None if SLURM picks the number
    gpus_per_node: int
    tasks_per_node: int

    @property
    def shape(self) -> Shape:
        return Shape(nodes=self.nodes, gpus_per_node=self.gpus_per_node)


def _number(given: Directives, name: str) -> int | None:
    """The sum over a list such as a100:2,h100:2."""
    listed = given.get(name)
    return sum(int(item.rpartition(":")[2]) for item in listed.split(",")) if listed else None


def _gpus_in_gres(listed: str | None) -> int | None:
    """gpu[:TYPE][:COUNT], where the count is 1 unless it is given. Shards and MPS are parts of one GPU."""
    counts = []
    for item in (listed or "").split(","):
        name, *parts = re.sub(r"^gres[:/]", "", item).split(":")
        if name == "gpu":
            counts.append(int(parts[-1]) if parts and parts[-1].isdigit() else 1)
        elif name in ("shard", "mps"):
            counts.append(1)
    if (listed or "").lower() == "none" or counts == [0]:
        raise UsageError(f"--gres={listed} asks for no GPU", "ask for one or more, as in --gres=gpu:4.")
    return sum(counts) or None


def _share(name: str, total: int, nodes: int | None) -> int:
    if nodes is None:
        raise UsageError(f"--{name} cannot be divided among an open number of nodes", "give one number to --nodes.")
    if total % nodes:
        message = f"--{name}={total} cannot be divided evenly among {nodes} nodes"
        raise UsageError(message, f"give a multiple of {nodes}; each node needs the same number.")
    return total // nodes


def _gpus_on_each(given: Directives) -> int | None:
    """By the options that need no number of nodes or tasks."""
    in_gres = _gpus_in_gres(given.get("gres"))
    if in_gres and "gpus-per-node" in given:
        raise UsageError("--gres=gpu and --gpus-per-node exclude each other", "give one of them.")
    if per_socket := _number(given, "gpus-per-socket"):
        if "sockets-per-node" not in given:
            raise UsageError("--gpus-per-socket needs --sockets-per-node", "add it, or give --gpus-per-node instead.")
        return per_socket * (_number(given, "sockets-per-node") or 1)
    return in_gres or _number(given, "gpus-per-node")


def _gpus_per_task(given: Directives) -> int | None:
    in_tres = re.search(r"\bgpu(:[\w.-]+)?[=:](\d+)", given.get("tres-per-task") or "")
    return int(in_tres[2]) if in_tres else _number(given, "gpus-per-task")


def has_several_tasks_per_node(given: Directives) -> bool:
    if "ntasks" in given and "nodes" in given:
        return given["ntasks"] != given["nodes"]
    return "ntasks-per-gpu" in given or (_number(given, "ntasks-per-node") or 1) > 1


def count_nodes(given: Directives, usual: int, starts_ranks: bool) -> int | None:
    """`usual` counts where the options leave it open. None if SLURM picks the number."""
    if stated := given.get("nodes"):
        fewest, *others = re.split("[-,:]", stated)
        return int(fewest) if set(others) <= {fewest} else None
    if "nodefile" in given or re.search(r"[,\[/]", given.get("nodelist") or ""):
        return None
    gpus = _number(given, "gpus")
    per_node = _gpus_on_each(given)
    if gpus and per_node:
        return -(-gpus // per_node)
    tasks = _number(given, "ntasks")
    tasks_per_node = _number(given, "ntasks-per-node") or (1 if starts_ranks else per_node)
    return -(-tasks // tasks_per_node) if tasks and tasks_per_node else usual


def complete(given: Directives, nodes: int | None, usual_gpus: int, starts_ranks: bool) -> Resources:
    """A launcher that `starts_ranks` runs once on each node. A bare interpreter on several runs once for each GPU."""
    tasks = _number(given, "ntasks-per-node")
    if not tasks and (total := _number(given, "ntasks")):
        tasks = _share("ntasks", total, nodes)
    asked = _gpus_on_each(given)
    if total := _number(given, "gpus"):
        share = _share("gpus", total, nodes)
        if asked and asked != share:
            raise UsageError(f"--gpus={total} is not {asked} on each of {nodes} nodes", "leave one of the numbers out.")
        asked = share
    per_task = _gpus_per_task(given)
    if per_task and not asked:
        tasks = tasks or 1
        asked = per_task * tasks
    gpus = asked or (tasks if tasks and not starts_ranks else usual_gpus)
    if per_gpu := _number(given, "ntasks-per-gpu"):
        tasks = per_gpu * gpus
    tasks = tasks or (1 if starts_ranks or nodes == 1 else max(gpus // (per_task or 1), 1))
    if starts_ranks and tasks > 1:
        name = next(name for name in reversed(_TASK_OPTIONS) if name in given)
        raise UsageError(f"--{name}={given[name]} would start the launcher {tasks} times on each node", _ONE_TASK_HINT)

    directives = dict(given)
    if nodes:
        directives["nodes"] = str(nodes)
    directives["ntasks-per-node"] = str(tasks)
    _unbind(directives, gpus, tasks)
    _ask_for_gpus(directives, gpus, is_asked=asked is not None)
    _follow_gpus(directives, gpus, tasks)
    return Resources(directives=directives, nodes=nodes, gpus_per_node=gpus, tasks_per_node=tasks)


def _unbind(directives: Directives, gpus: int, tasks: int) -> None:
    """These options hide the other tasks' GPUs, and a rank picks its own among all by LOCAL_RANK.

    --gpu-bind=none is no cure: SLURM 22.05 then leaves CUDA_VISIBLE_DEVICES unset, and other jobs' GPUs show.
    """
    directives.pop("ntasks-per-gpu", None)
    if tasks > 1 and (per_task := directives.pop("gpus-per-task", None)) and not _gpus_on_each(directives):
        directives["gpus-per-node"] = _of_same_type(per_task, gpus)


def _of_same_type(listed: str, gpus: int) -> str:
    kind, colon, _ = listed.rpartition(":")
    return str(gpus) if "," in kind else f"{kind}{colon}{gpus}"


def _ask_for_gpus(directives: Directives, gpus: int, is_asked: bool) -> None:
    """By --gres, which also clusters without cons_tres take."""
    listed = directives.pop("gpus-per-node", None)
    if not is_asked:
        listed = str(gpus)
    elif "gpus" in directives and directives["nodes"] != "1" and not (listed or _gpus_on_each(directives)):
        listed = _of_same_type(str(directives["gpus"]), gpus)  # --gpus alone may deal them out unevenly
    if listed:
        others = filter(None, [directives.get("gres")])
        directives["gres"] = ",".join([*(f"gpu:{item}" for item in listed.split(",")), *others])


def _follow_gpus(directives: Directives, gpus: int, tasks: int) -> None:
    has_whole_node = directives.get("exclusive", "") is None  # with a value, the node may still be shared
    has_cpus = "cpus-per-gpu" in directives or re.search(r"\bcpu\b", directives.get("tres-per-task") or "")
    if not has_cpus and not has_whole_node:
        directives.setdefault("cpus-per-task", str(max(CPUS_PER_GPU * gpus // tasks, 1)))
    if directives.keys().isdisjoint(("mem-per-cpu", "mem-per-gpu")):
        directives.setdefault("mem", "0" if has_whole_node else f"{MEMORY_PER_GPU_GIB * gpus}G")  # 0 is all of it
