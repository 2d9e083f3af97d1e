"""The sandbox of one tuning: which tier its trials get, and which of their failures are the sandbox's."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from autofit.core.sandbox import SandboxFacts
from autofit.core.units import MiB
from autofit.hardware.node import node_name
from autofit.job.job import Job
from autofit.probe.events import Confinement, ProbeConfig
from autofit.run.runner import Observation
from autofit.run.sandbox import blame, prepared, rules, tiers
from autofit.run.sandbox.files import free_bytes, nearest_folder, new_root, remove
from autofit.run.sandbox.home import Home
from autofit.run.sandbox.prepared import Mark, Prepared
from autofit.tuning.context import Context

_NEARLY_FULL_BYTES = 256 * MiB  # a writer that fails may take its file away before anyone looks
_FULL_BYTES = 64 * 1024
_IN_HUB_CACHE = re.compile(r"/(models|datasets)--")


@dataclass(frozen=True)
class Interference:
    """A trial's failure that the sandbox may have caused."""

    reason: str
    retry: bool  # the sandbox has changed, so the same launch may pass now


class Sandboxing:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._protected = _protected(context.job, list(map(str, context.job.outputs())))
        self._barred: dict[str, str] = {}  # why, by tier
        self._home_path = rules.real(context.scratch / f"autofit-{uuid.uuid4().hex[:12]}")
        if len(context.nodes) > 1:
            self._barred |= tiers.BARRED_FOR_TASKS
            self._home_path = rules.real(context.folder.path / "cache" / "sandbox" / uuid.uuid4().hex[:12])
        self._facts = self._choose()
        self._home: Home | None = None
        self._trouble = ""  # with making the layers for this launch
        self._started_ns = 0
        self._has_passed = False
        self._prepared: dict[str, Prepared] = {}
        self._never_kept: list[str] = []
        self._withheld: list[str] = []  # from this launch, to see whether they broke the last

    @property
    def facts(self) -> SandboxFacts:
        return self._facts

    def enclose(self, plan: ProbeConfig) -> ProbeConfig:
        """Before each launch."""
        if self._home is None:
            if len(self._context.nodes) > 1:
                remove(os.path.dirname(self._home_path))  # of a tuning whose every process was killed
            self._home = Home(self._home_path)
        kept = [os.path.join(self._home_path, "bytecode")]
        if not self._withheld:
            kept.append(self._data_of(plan).tree)
        protected = list(
            dict.fromkeys([*self._protected, *filter(rules.can_be_protected, map(rules.real, plan.outputs))])
        )
        nodes = self._context.nodes
        layers = [rules.node_layer(node.name) for node in nodes] if len(nodes) > 1 else [0]
        sandbox = Confinement(
            tier=self._facts.tier, home=self._home_path, kept=kept, protected=protected, node_layer=layers[0]
        )
        self._trouble = ""
        try:
            os.makedirs(self._home_path, mode=0o700, exist_ok=True)
            remove(sandbox.layers)
            os.mkdir(sandbox.layers)
            self._started_ns = os.stat(sandbox.layers).st_mtime_ns
            if sandbox.tier != "overlay":
                for layer in {0, *layers}:
                    prepared.lay_shadow(sandbox, layer)
        except OSError as error:
            self._trouble = str(error)
        return dataclasses.replace(plan, sandbox=sandbox)

    def review(self, plan: ProbeConfig, observation: Observation) -> Interference | None:
        """After each launch."""
        for log in observation.reading.all("log"):
            if log["sandbox"]["tier"] == "python" != self._facts.tier:
                self._facts = tiers.describe("python", "landlock: it does not work on every node")
        files = prepared.written(plan.sandbox)
        failure = observation.failure
        broke = bool(observation.out_of_scope or (failure and failure.verdict.is_breakdown))
        withheld, self._withheld = self._withheld, []
        if not broke:
            self._never_kept += withheld
            self._has_passed = self._has_passed or observation.reading.finished
        found = None
        if broke:
            lines = _evidence(observation)
            found = self._lack_of_space(observation, lines) or self._refusal(plan, observation, lines)
            if not found and not withheld:
                found = self._stale_data(plan, observation, lines)
        with contextlib.suppress(OSError):
            self._keep(plan, observation, files, broke)
        remove(plan.sandbox.layers)
        return found and dataclasses.replace(found, reason=self._context.secrets.hide(found.reason))

    def close(self) -> None:
        """After the last launch."""
        if self._home:
            self._home.close()
        self._home, self._prepared = None, {}
        if len(self._context.nodes) > 1:
            remove(os.path.dirname(self._home_path))

    def _choose(self) -> SandboxFacts:
        return tiers.choose(self._context.job.environment, str(self._context.scratch), self._protected, self._barred)

    def _data_of(self, plan: ProbeConfig) -> Prepared:
        """Trials share prepared data if they share sample lengths, since another cutoff makes other data."""
        tree = os.path.join(self._home_path, f"prepared-{len(self._prepared)}")
        return self._prepared.setdefault(plan.scan_cache, Prepared(tree))

    def _keep(self, plan: ProbeConfig, observation: Observation, files: dict[str, str], broke: bool) -> None:
        prepared.keep_bytecode(files, plan.sandbox.kept[0])
        data, reading = self._data_of(plan), observation.reading
        changed = data.changed()
        outputs = [*plan.outputs, *(record["path"] for record in reading.all("output"))]
        # A job that saves into its working folder prepares its data there too.
        outputs = [path for path in map(rules.real, outputs) if not (os.getcwd() + "/").startswith(path + "/")]
        if (ready := reading.last("ready")) and not (broke and data.paths):
            self._never_kept += changed  # the job writes them anew or appends to them, so they save it nothing
            mark = Mark(time_ns=ready["time_ns"], unfinished=ready["unfinished"])
            data.take(files, mark, self._started_ns, outputs + self._never_kept)
        elif changed or self._never_kept:
            data.drop([*map(new_root, changed), *self._never_kept])

    def _lack_of_space(self, observation: Observation, lines: list[str]) -> Interference | None:
        reading, folder = observation.reading, self._context.folder
        line = blame.lacks_space([*lines, self._trouble, *(log["sandbox"]["error"] for log in reading.all("log"))])
        if free_bytes(str(folder.path)) < (_NEARLY_FULL_BYTES if line and len(reading.nodes) > 1 else _FULL_BYTES):
            return Interference(f"the result folder {folder} is full; name another with --out", retry=False)
        if reading.phase in ("eval", "save") and reading.all("fits"):  # the result says what is unchecked
            return None
        for told in (log["sandbox"] for log in reading.all("log")):
            if told.get("filled_memory"):
                return Interference(told["filled_memory"], retry=False)
            if line and (told["free_bytes"] < _NEARLY_FULL_BYTES or "quota" in line):
                reason = f"{told['scratch']}, which takes a trial's writes, is full; name another folder with --scratch"
                return Interference(reason, retry=False)
        return None

    def _refusal(self, plan: ProbeConfig, observation: Observation, lines: list[str]) -> Interference | None:
        tier = plan.sandbox.tier
        errors = [self._trouble, *(log["sandbox"]["error"] for log in observation.reading.all("log"))]
        line = next(filter(None, errors), None)
        if not (observation.failure and "in _execute_child" in observation.failure.detail):  # a program's own mode
            line = line or blame.refusal(tier, lines)
        if tier != "overlay":
            line = line or blame.unseen(lines, plan.sandbox)
        if tier != "python" and not self._has_passed:
            line = line or blame.broken_helper(lines)
        if not line:
            return None
        reason = f"the {tier} sandbox got in its way ({line[:200]})"
        if tier != "overlay":
            return Interference(reason, retry=False)
        # Folders of other owners can be overlaid once they are known.
        folders = [nearest_folder(path) for path in blame.paths_in(line) if not os.path.isfile(path)]
        unknown = [path for path in folders if path not in self._protected and rules.can_be_protected(path)]
        if unknown and "too large for defined" in line:
            self._protected += unknown
            return Interference(reason, retry=True)
        self._barred[tier] = f"it got in the job's way ({self._context.secrets.hide(line)[:100]})"
        weaker = self._choose()
        if weaker.tier == "python":  # it would let through what the kernel has just refused
            return Interference(reason, retry=False)
        self._facts = weaker
        return Interference(reason, retry=True)

    def _stale_data(self, plan: ProbeConfig, observation: Observation, lines: list[str]) -> Interference | None:
        data = self._data_of(plan)
        if named := blame.offenders(lines, data.paths):
            self._never_kept += named
            return Interference(f"it tripped over {named[0]}, which an earlier trial had made", retry=True)
        if data.paths and observation.reading.phase == "load" and not observation.reading.all("unsupported"):
            self._withheld = sorted(set(map(new_root, data.paths)))
            return Interference("it may have tripped over files that an earlier trial had made", retry=True)
        return None


def for_follower(plan: ProbeConfig, job: Job) -> ProbeConfig:
    """The leader's plan, with what this node's command names and the tier that its kernel has."""
    protected = list(dict.fromkeys([*plan.sandbox.protected, *_protected(job, plan.outputs)]))
    tier = plan.sandbox.tier
    if tier == "landlock":
        tier = tiers.choose({**job.environment, tiers.VARIABLE: tier}, os.path.dirname(plan.scratch), protected).tier
    layer = rules.node_layer(node_name(job.environment))
    sandbox = dataclasses.replace(plan.sandbox, tier=tier, protected=protected, node_layer=layer)
    return dataclasses.replace(plan, sandbox=sandbox)


def _evidence(observation: Observation) -> list[str]:
    failure, logs = observation.failure, observation.reading.all("log")
    logged = [line for log in logs for line in log["sandbox"]["lines"]]
    if failure is None:
        return [observation.out_of_scope]
    if not observation.reading.all("failure"):  # no exception says why it ended
        return [failure.reason, *logged]
    return blame.evidence(failure.reason, failure.detail, logged)


def _protected(job: Job, outputs: list[str]) -> list[str]:
    environment = job.environment
    usual = [os.getcwd(), rules.home_folder(environment), rules.temporary_folder(environment)]
    paths = map(rules.real, [*usual, *outputs, *_named_paths(job)])
    return list(dict.fromkeys(filter(rules.can_be_protected, paths)))


def _named_paths(job: Job) -> Iterator[str]:
    """Under any flag or key, since its name does not tell whether the job writes there."""
    for setting in job.settings():
        for value in setting.value if isinstance(setting.value, list) else [setting.value]:
            if not isinstance(value, str) or "cache" in setting.name or not value.isprintable():
                continue
            path = os.path.expanduser(os.path.expandvars(value))
            is_path = os.path.isabs(path) or path.startswith("../") or os.path.exists(path)
            if is_path and not _IN_HUB_CACHE.search(path) and job.secrets.hide(value) == value:
                yield path
