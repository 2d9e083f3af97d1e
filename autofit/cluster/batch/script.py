"""From a request to a script: the resources, the template that suits them, and what goes into it."""

import os
from dataclasses import replace
from pathlib import Path

from autofit.cluster import templates, wrappers
from autofit.cluster.batch import directives, resources
from autofit.cluster.batch.binds import Binds
from autofit.cluster.batch.command import TaskCommand, UserCommand
from autofit.cluster.batch.request import Container, Request
from autofit.cluster.batch.resources import Resources
from autofit.cluster.templates import Additions
from autofit.config.setting_roles import Setting
from autofit.core.errors import UsageError
from autofit.launchers import allocation
from autofit.launchers.accelerate import default_config
from autofit.launchers.base import Shape
from autofit.report.phrases import counted
from autofit.secrets.hiding import Secrets

_ACCELERATE = ["accelerate", "launch"]
_LAUNCHERS = {"one_node": _ACCELERATE, "accelerate": _ACCELERATE, "deepspeed": ["deepspeed"]}  # the others: torchrun
_WITH_HOSTFILE = "deepspeed"  # the template that has no srun: autofit starts the nodes that its hostfile lists
# srun's options that ask for resources, which a step can have only if the job has.
_OF_THE_JOB = (
    *("nodes", "nodelist", "exclude", "partition", "account", "qos", "time", "constraint", "job-name", "reservation"),
    *("ntasks", "ntasks-per-node", "gres", "gpus", "gpus-per-node", "gpus-per-task"),
    *("cpus-per-task", "cpus-per-gpu", "mem", "mem-per-cpu", "mem-per-gpu"),
)


class Script:
    """The script for a request. `notes` are what the user should know before submitting it."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.notes: list[str] = []
        self._srun: list[str] | None = None  # the options of the srun in the user's command
        sbatch_options = request.sbatch_options
        self._command = None
        if request.job:
            self._srun, words, of_the_job = _without_srun(self._whole_command())
            sbatch_options = [*of_the_job, *sbatch_options]
            self._command = self._read(words)
            self.notes += (f"warning: {fault.message}; {fault.hint}" for fault in self._command.faults)
        self._resources = self._count(directives.collect(sbatch_options))
        self._template = self._pick_template()

    def _whole_command(self) -> list[str]:
        request = self._request
        if request.is_command:
            return request.job
        launcher = _LAUNCHERS.get(request.template or "accelerate", ["torchrun"])
        if launcher != _ACCELERATE and request.job[0].startswith("-"):
            message = f"the template {request.template} takes no launcher's option such as {request.job[0]}"
            raise UsageError(message, f"give the whole command after --, as in `-- {launcher[0]} OPTIONS SCRIPT`.")
        return [*launcher, *request.job]

    def _read(self, words: list[str]) -> UserCommand:
        setup = self._request.setup
        environment = dict(os.environ)
        if setup.venv:
            environment["PATH"] = os.pathsep.join([os.path.join(setup.venv, "bin"), environment.get("PATH", "")])
        is_elsewhere = self._enters_container or setup.modules or setup.sources or setup.conda
        return UserCommand(words, environment, runs_here=not is_elsewhere)

    @property
    def _enters_container(self) -> bool:
        return bool(self._request.container) or wrappers.enters_container(self._request.job)

    def _count(self, given: directives.Directives) -> Resources:
        """sbatch's options count first, then the command's own numbers, and then the template's."""
        command = self._command
        stated = command.stated_shape if command else Shape()
        starts_ranks = command.starts_ranks if command else True
        if starts_ranks is None or (command and command.starts_tasks):  # only the options tell
            starts_ranks = not resources.has_several_tasks_per_node(given)
        is_for_several = self._request.template not in (None, "one_node")
        is_for_one = self._request.template == "one_node"
        usual_nodes = 1 if is_for_one else stated.nodes or (2 if is_for_several else 1)
        nodes = resources.count_nodes(given, usual_nodes, starts_ranks)
        if is_for_one and nodes != 1:
            raise UsageError("the template one_node is for one node", "leave --template out.")
        usual_gpus = stated.gpus_per_node or (8 if is_for_several or nodes != 1 else 4)
        found = resources.complete(given, nodes, usual_gpus, starts_ranks)
        if "gpus" in given and "nodes" not in given and found.gpus_per_node > 8:
            self.notes.append(
                f"the script asks for {found.gpus_per_node} GPUs on one node; give --nodes to divide them"
            )
        if stated.gpus_per_node and nodes and command and not command.starts_tasks:
            own = (stated.nodes or 1) * stated.gpus_per_node
            if own != nodes * found.gpus_per_node:
                self.notes.append(
                    f"the job's own settings are for {counted(own, 'GPU')}, and the script trains on "
                    f"{nodes * found.gpus_per_node}. The global batch changes with that, unless you give --global-batch"
                )
        return found

    def _pick_template(self) -> str:
        request = self._request
        named = request.template
        container = request.container and request.container.template
        if container and not self._command and named in _LAUNCHERS:
            raise UsageError(f"in a container, the template {named} needs the job", "add the script and its arguments.")
        if self._command and self._command.starts_tasks:
            if container or named == "tune_then_train":
                raise UsageError(
                    "the command has srun within a shell's text", "leave that srun out; the script has one."
                )
            return "one_node"
        if named == "tune_then_train":
            if "wait" in self._resources.directives:
                raise UsageError("with --wait the first job would wait for the second", "give it to sbatch itself.")
            return named
        if container:
            return container
        is_one_task = self._resources.nodes == 1 and self._resources.tasks_per_node == 1
        if not self._command:
            return named or ("one_node" if is_one_task else "accelerate")
        if named == _WITH_HOSTFILE and not request.is_command:
            return named
        return "one_node" if is_one_task and self._srun is None else "torchrun"

    def _task(self) -> TaskCommand | None:
        """None where the template's own launcher stays."""
        command = self._command
        if command is None or self._template == _WITH_HOSTFILE:
            return None
        is_one_node = self._resources.nodes == 1
        settings = command.node_settings(self._resources.shape)
        if command.starts_tasks:
            self.notes.append("the command has an srun of its own, so its options for the nodes stay as they are")
            task = command.as_given()
        elif not command.starts_ranks and is_one_node and self._resources.tasks_per_node == 1:
            task = command.as_given()
        elif settings:
            task = command.with_settings(settings)
        else:
            task = self._unknown(command)
        if self._request.is_command or command.words[:2] != _ACCELERATE:
            return replace(task, words=["--", *task.words])
        # Left implied, so that `launch` takes the accelerate of its own environment.
        return replace(task, words=task.words[2:]) if task.words else replace(task, job=task.job[2:])

    def _unknown(self, command: UserCommand) -> TaskCommand:
        if self._resources.tasks_per_node > 1:
            variables = allocation.RANK_VARIABLES
        elif self._resources.nodes != 1:
            variables = allocation.NODE_VARIABLES
        else:
            return command.as_given()
        self.notes.append(
            f"it is not clear how {command.words[0]} finds the job's other tasks. "
            f"It starts once in each, and must read {', '.join(variables)}"
        )
        return replace(command.as_given(), variables=variables)

    def _binds(self, container: Container) -> Binds:
        binds = Binds(container.binds)
        for path in self._request.written_folders:
            binds.add(Setting("out", str(path)))
        binds.add(Setting("environment", self._request.setup.venv))  # unless it is only in the image
        if self._command:
            binds.add_command(self._command.arguments)
            binds.add(Setting("dataset_dir", "data"))  # LLaMA-Factory's default
            binds.add_config(Path(default_config(os.environ)))
        for folder in binds.unwritable():
            self.notes.append(
                f"the job writes to {folder}, which you cannot; add --bind FOLDER:{folder} if it is the image's"
            )
        return binds

    def text(self) -> str:
        request = self._request
        asked = self._resources.directives
        task = self._task()
        variables: dict[str, str | list[str]] = {}
        if request.training_time:
            variables["training_time"] = request.training_time
        if container := request.container:
            binds = self._binds(container)
            variables |= {"image": container.image or "", "container_options": container.options}
            variables |= {"inputs": binds.inputs, "outputs": binds.outputs, "mounts": ",".join(binds.mounts)}
            variables = {name: value for name, value in variables.items() if value}
        if "exclusive" in asked and self._template != "one_node":  # the job has more GPUs than its steps get
            variables["gpus"] = str(self._resources.gpus_per_node)
        activation = request.setup.activation()
        additions = Additions(
            dropped=[name for name in resources.DECIDED if name not in asked],
            setup=request.setup.of_the_host() + ([] if container else activation),
            setup_inside=activation if container else [],
            container=container.template if container else None,
            tells_end=self._enters_container,
            srun=self._srun or [],
            command=task.words if task else None,
            exports=task.variables if task else {},
        )
        job = task.job if task else request.job
        values = [text for value in variables.values() for text in ([value] if isinstance(value, str) else value)]
        texts = [*values, *request.options, *request.job]
        secrets = Secrets(texts, os.environ)
        # The script would say so too, but only after the wait in the queue.
        if unset := [variable for variable in secrets.needed_by(texts) if variable not in os.environ]:
            self.notes.append(f"the script holds no secret; export {', '.join(unset)} before you submit it")
        self.notes = secrets.hide_within(self.notes)
        return templates.fill(self._template, asked, variables, request.options, job, secrets, additions)


def _without_srun(words: list[str]) -> tuple[list[str] | None, list[str], list[directives.Option]]:
    """The options for the script's own srun, the rest of the command, and the options that go to sbatch."""
    options, rest = wrappers.take_out_srun(words)
    if options is None:
        return None, rest, []
    if not rest:
        raise UsageError("srun is given no command", "put the training's command after its options.")
    kept: list[str] = []
    of_the_job: list[directives.Option] = []
    for option in options:
        flag = option[0].partition("=")[0]
        name = flag[2:] if flag.startswith("--") else directives.SHORT.get(flag[1:2])
        if name in _OF_THE_JOB:
            of_the_job += directives.read(option)[0]
        else:
            kept += option
    return kept, rest, of_the_job
