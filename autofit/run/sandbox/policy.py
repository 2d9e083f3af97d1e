"""The sandbox of one tuning: which tier its trials get, and which of their failures are the sandbox's."""

import contextlib
import dataclasses
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from autofit.core.paths import portable
from autofit.core.sandbox import SandboxFacts
from autofit.core.units import MiB
from autofit.hardware.node import Node, node_name
from autofit.job.job import Job
from autofit.probe import events
from autofit.probe.config import Confinement, ProbeConfig
from autofit.run.sandbox import blame, prepared, tiers, writable
from autofit.run.sandbox.files import free_bytes, nearest_folder, new_root, remove, within
from autofit.run.sandbox.home import Home
from autofit.run.trial.events import TrialEvents
from autofit.run.trial.observe import Observation

_NEARLY_FULL_BYTES = 256 * MiB  # a writer that fails may take its file away before anyone looks
_FULL_BYTES = 64 * 1024
_IN_HUB_CACHE = re.compile(r"/(models|datasets)--")


@dataclasses.dataclass(frozen=True)
class Interference:
    """A trial's failure that the sandbox may have caused."""

    reason: str
    retry: bool = False  # the sandbox has changed, so the same launch may pass now


class SandboxPolicy:
    """Encloses each launch of a tuning, keeps the data that it prepared, and gives way where it broke the job."""

    def __init__(self, job: Job, nodes: Sequence[Node], scratch: Path, result_folder: Path) -> None:
        self._job = job
        self._scratch = scratch
        self._result_folder = str(result_folder)
        self._protected = _protected(job, list(map(str, job.outputs())))
        self._has_followers = len(nodes) > 1
        self._barred: dict[str, str] = {}  # why, by tier
        self._layers = [0]  # by task
        home = scratch / f"autofit-{uuid.uuid4().hex[:12]}"
        if self._has_followers:
            self._barred |= tiers.BARRED_FOR_TASKS
            self._layers = [writable.node_layer(node.name) for node in nodes]
            home = result_folder / "cache" / "sandbox" / uuid.uuid4().hex[:12]
            remove(writable.real(home.parent))  # of a tuning whose every process was killed
        self.facts = self._choose()
        self._home = Home(writable.real(home))
        self._trouble = ""  # with making the layers for this launch
        self._started_ns = 0
        self._has_passed = False
        self._prepared: dict[str, prepared.Prepared] = {}
        self._never_kept: list[str] = []
        self._withheld: list[str] = []  # from this launch, to see whether they broke the last

    def enclose(self, config: ProbeConfig) -> ProbeConfig:
        """Before each launch."""
        kept = [os.path.join(self._home.path, "bytecode")]
        if not self._withheld:
            kept.append(self._data_of(config).tree)
        outputs = filter(writable.can_be_protected, map(writable.real, config.outputs))
        protected = list(dict.fromkeys([*self._protected, *outputs]))
        sandbox = Confinement(
            tier=self.facts.tier, home=self._home.path, kept=kept, protected=protected, node_layer=self._layers[0]
        )
        self._trouble = ""
        try:
            os.makedirs(self._home.path, mode=0o700, exist_ok=True)
            remove(sandbox.layers)
            os.mkdir(sandbox.layers)
            self._started_ns = os.stat(sandbox.layers).st_mtime_ns
            if sandbox.tier != "overlay":
                for layer in {0, *self._layers}:
                    prepared.lay_shadow(sandbox, layer)
        except OSError as error:
            self._trouble = str(error)
        return dataclasses.replace(config, sandbox=sandbox)

    def review(self, config: ProbeConfig, observation: Observation) -> Interference | None:
        """After each launch."""
        seen = observation.seen
        reports = [log.sandbox for log in seen.all(events.Log)]
        if self.facts.tier != "python" and any(report.tier == "python" for report in reports):
            self.facts = tiers.describe("python", "landlock: it does not work on every node")
        written = prepared.written_by_trial(config.sandbox)
        failure = observation.failure
        broke = bool(observation.out_of_scope or (failure and failure.verdict.is_breakdown))
        withheld = self._withheld
        self._withheld = []
        found = None
        if broke:
            lines = _evidence(observation, [line for report in reports for line in report.lines])
            errors = [error for error in (self._trouble, *(report.error for report in reports)) if error]
            detail = failure.detail if failure else ""
            found = self._lack_of_space(seen, lines + errors)
            line = errors[0] if errors else blame.obstruction(config.sandbox, lines, detail, self._has_passed)
            if line and not found:
                found = self._give_way(config.sandbox.tier, line)
            if not found and not withheld:
                found = self._stale_data(config, seen, lines)
        else:
            self._never_kept += withheld
            self._has_passed = self._has_passed or seen.finished
        with contextlib.suppress(OSError):
            self._keep(config, seen, written, broke)
        remove(config.sandbox.layers)
        return self._job.secrets.hide_within(found)

    def close(self) -> None:
        """After the last launch."""
        self._home.close()
        if self._has_followers:
            remove(os.path.dirname(self._home.path))

    def _choose(self) -> SandboxFacts:
        return tiers.choose(self._job.environment, str(self._scratch), self._protected, self._barred)

    def _data_of(self, config: ProbeConfig) -> prepared.Prepared:
        """Trials share prepared data if they share sample lengths, since another cutoff makes other data."""
        tree = os.path.join(self._home.path, f"prepared-{len(self._prepared)}")
        return self._prepared.setdefault(config.scan_cache, prepared.Prepared(tree))

    def _keep(self, config: ProbeConfig, seen: TrialEvents, written: dict[str, str], broke: bool) -> None:
        prepared.keep_bytecode(written, config.sandbox.kept[0])
        data = self._data_of(config)
        changed = data.changed()
        outputs = [*config.outputs, *(output.path for output in seen.all(events.Output))]
        # A job that saves into its working folder prepares its data there too.
        outputs = [path for path in map(writable.real, outputs) if not within(os.getcwd(), path)]
        if (ready := seen.last(events.DataReady)) and not (broke and data.stamps):
            self._never_kept += changed  # the job writes them anew or appends to them, so they save it nothing
            data.take(written, ready, self._started_ns, outputs + self._never_kept)
        elif changed or self._never_kept:
            data.drop([*map(new_root, changed), *self._never_kept])

    def _lack_of_space(self, seen: TrialEvents, lines: list[str]) -> Interference | None:
        line = blame.lacks_space(lines)
        least_bytes = _NEARLY_FULL_BYTES if line and self._has_followers else _FULL_BYTES
        if free_bytes(self._result_folder) < least_bytes:
            return Interference(f"the result folder {portable(self._result_folder)} is full; name another with --out")
        if seen.is_past_steps:  # the result says what is unchecked
            return None
        for report in (log.sandbox for log in seen.all(events.Log)):
            if report.filled_memory:
                return Interference(report.filled_memory)
            if line and (report.free_bytes < _NEARLY_FULL_BYTES or "quota" in line):
                hint = "name another folder with --scratch"
                return Interference(f"{report.scratch}, which takes a trial's writes, is full; {hint}")
        return None

    def _give_way(self, tier: str, line: str) -> Interference:
        """Changes the sandbox, where a retry can get past the failure that this line shows."""
        reason = f"the {tier} sandbox got in its way ({line[:200]})"
        if tier != "overlay":
            return Interference(reason)
        # Folders of other owners can be overlaid once they are known.
        folders = [nearest_folder(path) for path in blame.paths_in(line) if not os.path.isfile(path)]
        unknown = [path for path in folders if path not in self._protected and writable.can_be_protected(path)]
        if unknown and "too large for defined" in line:
            self._protected += unknown
            return Interference(reason, retry=True)
        self._barred[tier] = f"it got in the job's way ({self._job.secrets.hide(line)[:100]})"
        weaker = self._choose()
        if weaker.tier == "python":  # it would let through what the kernel has just refused
            return Interference(reason)
        self.facts = weaker
        return Interference(reason, retry=True)

    def _stale_data(self, config: ProbeConfig, seen: TrialEvents, lines: list[str]) -> Interference | None:
        data = self._data_of(config)
        if named := blame.offenders(lines, data.stamps):
            self._never_kept += named
            return Interference(f"it tripped over {named[0]}, which an earlier trial had made", retry=True)
        if data.stamps and seen.phase == "load" and not seen.all(events.Unsupported):
            self._withheld = sorted(set(map(new_root, data.stamps)))
            return Interference("it may have tripped over files that an earlier trial had made", retry=True)
        return None


def for_follower(config: ProbeConfig, job: Job) -> ProbeConfig:
    """The leader's config, with what this node's command names and the tier that its kernel has."""
    protected = list(dict.fromkeys([*config.sandbox.protected, *_protected(job, config.outputs)]))
    tier = config.sandbox.tier
    if tier == "landlock":
        tier = tiers.choose({**job.environment, tiers.VARIABLE: tier}, os.path.dirname(config.scratch), protected).tier
    layer = writable.node_layer(node_name(job.environment))
    sandbox = dataclasses.replace(config.sandbox, tier=tier, protected=protected, node_layer=layer)
    return dataclasses.replace(config, sandbox=sandbox)


def _evidence(observation: Observation, logged: list[str]) -> list[str]:
    if observation.failure is None:
        return [observation.out_of_scope]
    if not observation.seen.all(events.Failure):  # no exception says why it ended
        return [observation.failure.reason, *logged]
    return blame.evidence(observation.failure.reason, observation.failure.detail, logged)


def _protected(job: Job, outputs: list[str]) -> list[str]:
    usual = [os.getcwd(), writable.home_folder(job.environment), writable.temporary_folder(job.environment)]
    paths = map(writable.real, [*usual, *outputs, *_named_paths(job)])
    return list(dict.fromkeys(filter(writable.can_be_protected, paths)))


def _named_paths(job: Job) -> Iterator[str]:
    """Under any flag or key, since its name does not tell whether the job writes there."""
    for setting in job.settings:
        for value in setting.value if isinstance(setting.value, list) else [setting.value]:
            if not isinstance(value, str) or "cache" in setting.name or not value.isprintable():
                continue
            path = os.path.expanduser(os.path.expandvars(value))
            is_path = os.path.isabs(path) or path.startswith("../") or os.path.exists(path)
            if is_path and not _IN_HUB_CACHE.search(path) and job.secrets.hide(value) == value:
                yield path
