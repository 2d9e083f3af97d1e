"""`autofit plan`."""

from __future__ import annotations

import os
import re
import sys
from typing import TYPE_CHECKING

from autofit.cli import arguments
from autofit.core.candidate import Values
from autofit.core.errors import Exit, OutOfScopeError, UsageError, choices_hint
from autofit.knobs.domains import Numbers

if TYPE_CHECKING:
    from pathlib import Path

    from autofit.core.plan import Plan
    from autofit.job.job import Job
    from autofit.planning.nodes import Wanted
    from autofit.planning.plan_input import Asked

OPTIONS = {
    "--out": ("DIR", "also write the plan there, as report.html"),
    "--gpus": ("NxCARD", "such as 8xA100-80GB, or 8x48GiB for any card (default: this machine's)"),
    "--gpus-per-node": ("N", "default: as the command has it, or 8"),
    "--host-memory": ("SIZE", "of each node (default: enough)"),
    "--longest": ("TOKENS", "in the longest sample, if that is below the cutoff"),
    "--model": ("ID|DIR|config.json", "with this, no command is needed, and --pin gives the job's knobs"),
    "--method": ("full|lora|qlora", "default: full"),
    "--task": ("sft|dpo", "default: sft"),
    "--lora-rank": ("N", "default: 16"),
    "--lora-targets": ("NAME[,NAME...]", "default: all linear layers"),
    "--lora-dropout": ("P", "default: 0.05"),
    "--dtype": ("bf16|fp16|fp32", "in which the weights are loaded (default: the checkpoint's)"),
    "--mixed-precision": ("no|bf16|fp16", "default: no"),
    "--optimizer": ("NAME", "as Trainer names it (default: Trainer's)"),
    "--fsdp-version": ("1|2", "default: 1"),
    "--versions": ("NAME=VERSION[,...]", "such as transformers=4.46,torch=2.4 (default: the installed ones)"),
    "--picture": ("WIDTHxHEIGHT", "of the largest picture (default: the job's limit, or 1024x1024)"),
    "--pictures": ("N", "in a sample (default: 1)"),
    "--trust-remote-code": ("", "run the model's own code, as a job with that setting does"),
}
# `explain` takes the options above too, and not these.
_OWN_OPTIONS = {
    "--check": ("", "exit 3 unless the job plainly fits as given"),
    "--nodes": ("N[,N...]", "compare these numbers of nodes by time and GPU-hours, such as 1,2,4"),
    "--steps": ("N", "with --nodes: the job's updates (default: its max_steps)"),
    "--samples": ("N", "with --nodes: the samples in the data, for a job that counts in epochs"),
    "--network": ("GBIT/S", "of each node, such as 100 or 8x400 (default: 400)"),
}
_MOST_COUNTS = 16  # of nodes in one comparison
_BITS = {"bf16": 16, "bfloat16": 16, "fp16": 16, "float16": 16, "half": 16, "fp32": 32, "float32": 32}
_USUAL_RANK = 16


def _versions(texts: list[str]) -> dict[str, str]:
    from autofit.config.installed import WATCHED

    found = {}
    for pair in re.sub(r"\s*=+\s*", "=", ",".join(texts)).replace(",", " ").split():
        name, _, version = pair.lower().partition("=")
        name = name.replace("_", "-")
        if not re.fullmatch(r"v?\d{1,4}(\.\d{1,4})*([.+a-z][\w.+]{0,40})?", version):
            raise UsageError(f"--versions cannot have {pair!r}", "give names and versions, such as transformers=4.46.")
        if name not in WATCHED:
            raise UsageError(f"the version of {name!r} does not bear on a plan", choices_hint(name, WATCHED))
        found[name] = version.removeprefix("v")
    return found


def _pixels(text: str) -> int:
    sides = re.fullmatch(r"([1-9]\d{0,4}) *[x×*] *([1-9]\d{0,4})", text.lower())
    if not sides:
        raise UsageError(f"--picture cannot be {text!r}", "give its sides in pixels, such as 1024x768.")
    return int(sides[1]) * int(sides[2])


def _gigabits(text: str) -> float:
    """A capital B would be bytes, which is eight times as much, so it is refused."""
    found = re.fullmatch(r"(?:([1-9]\d?) *[x×*] *)?(\d{1,5}(?:\.\d{1,3})?) *(?:[Gg](?:b|bit|bE)?(?:/s|ps)?)?", text)
    if not found or not float(found[2]):
        raise UsageError(f"--network cannot be {text!r}", "give each node's gigabits a second, such as 100 or 8x400.")
    return int(found[1] or 1) * float(found[2])


def _compared(own: dict[str, list[str]], gpus_per_node: int | None) -> Wanted | None:
    from autofit.planning.nodes import Wanted

    length = {name: Numbers().parse(f"--{name}", own[name][-1]) for name in ("steps", "samples") if name in own}
    if "nodes" not in own:
        if length:
            raise UsageError(
                f"--{min(length)} is only for a comparison of nodes", "add --nodes, such as --nodes 1,2,4."
            )
        return None
    words = ",".join(own["nodes"]).replace(",", " ").split() or [""]
    counts = sorted({Numbers().parse("each of --nodes", word) for word in words})
    if len(counts) > _MOST_COUNTS:
        raise UsageError(f"--nodes has {len(counts)} numbers", f"compare at most {_MOST_COUNTS}.")
    return Wanted(counts=tuple(counts), gpus_per_node=gpus_per_node, **length)


def asked(own: dict[str, list[str]]) -> Asked:
    from autofit.core.units import parse_size
    from autofit.hardware import catalog
    from autofit.planning.plan_input import Asked
    from autofit.predict.speed import BYTES_PER_GIGABIT, USUAL_NETWORK

    said = {name: values[-1].strip() for name, values in own.items() if values}

    def choice(name: str, *values: str) -> str | None:
        word = said.get(name)
        if word is not None and word.lower() not in values:
            raise UsageError(f"--{name.replace('_', '-')} cannot be {word!r}", choices_hint(word.lower(), values))
        return word.lower() if word else None

    def number(name: str) -> int | None:
        word = said.get(name)
        return None if word is None else int(Numbers().parse(f"--{name.replace('_', '-')}", word))

    method = choice("method", "full", "lora", "qlora")
    targets = said.get("lora_targets")
    dropout = said.get("lora_dropout")
    if dropout is not None and not re.fullmatch(r"0|0?\.\d+", dropout):
        raise UsageError(f"--lora-dropout cannot be {dropout!r}", "give a share below 1, such as 0.05.")
    rank = None
    if method == "full":
        rank = 0
    elif method or targets or "lora_rank" in own:
        rank = number("lora_rank") or _USUAL_RANK
    names = tuple(name for name in re.split(r"[,|\s]+", targets or "") if name not in ("", "all", "all-linear"))
    version = choice("fsdp_version", "1", "2")
    workload = {
        "model": said.get("model"),
        "task": choice("task", "sft", "dpo"),
        "lora_rank": rank,
        "lora_targets": None if targets is None else names,
        "lora_dropout": None if dropout is None else float(dropout),
        "weight_bits": _BITS.get(choice("dtype", *_BITS) or ""),
        "mixed_precision": choice("mixed_precision", "no", "bf16", "fp16"),
        "optimizer": said.get("optimizer", "").lower() or None,
        "longest": number("longest"),
        "fsdp_version": int(version) if version else None,
        "pixels": _pixels(said["picture"]) if "picture" in said else None,
        "pictures": number("pictures"),
        "trusts_code": "trust_remote_code" in own or None,
    }
    knobs: Values = {"quantization": "4bit"} if method == "qlora" else {}
    if "8bit" in said.get("optimizer", ""):
        knobs["optimizer"] = "8bit"
    count, card = catalog.parse(said["gpus"]) if "gpus" in own else (None, None)
    return Asked(
        workload={name: value for name, value in workload.items() if value is not None},
        knobs=knobs,
        gpus=count,
        card=card,
        per_node=number("gpus_per_node"),
        host_bytes=parse_size(said["host_memory"]) if "host_memory" in own else None,
        network_bytes_per_second=_gigabits(said["network"]) * BYTES_PER_GIGABIT if "network" in said else USUAL_NETWORK,
        versions=_versions(own.get("versions", [])),
    )


def job_of(parsed: arguments.Arguments, places: dict[str, str], versions: dict[str, str] | None = None) -> Job | None:
    """A launcher that is not installed here is read all the same."""
    from autofit.cluster import wrappers
    from autofit.config.installed import locate
    from autofit.job.job import Job

    if not parsed.command:
        return None
    command = wrappers.inner(parsed.command) if wrappers.is_wrapped(parsed.command) else parsed.command
    beside_python = os.path.join(os.path.dirname(sys.executable), command[0])
    program = locate(command[0], os.environ, parsed.implied) or beside_python
    try:
        return Job([program, *command[1:]], os.environ, places, versions)
    except OutOfScopeError as error:
        raise UsageError(f"this job cannot be predicted: {error}", "describe it with --model instead.") from None


def _write_page(made: Plan, out: Path) -> None:
    from autofit.report import page, plan_page, progress
    from autofit.store.files import write_whole
    from autofit.store.folder import ResultFolder

    folder = ResultFolder(out)
    path = out / "plan.html" if folder.result_file.exists() else out / folder.report.name
    out.mkdir(parents=True, exist_ok=True)
    write_whole(path, page.render(plan_page.page(made)))
    progress.say(f"wrote {path}")


def run(words: list[str]) -> int:
    parsed = arguments.parse("plan", words, OPTIONS | _OWN_OPTIONS)

    from autofit.cli import options
    from autofit.core.plan import Fit
    from autofit.planning import plan, plan_input
    from autofit.report.plan import render
    from autofit.secrets.hiding import Secrets
    from autofit.store.files import as_json

    chosen = options.read(parsed.own)
    wanted = asked(parsed.own)
    compared = _compared(parsed.own, wanted.per_node)
    if not parsed.command and "model" not in wanted.workload:
        raise UsageError("there is nothing to plan", "give a command as for `autofit launch`, or --model.")
    job = job_of(parsed, chosen.places, wanted.versions)
    secrets = job.secrets if job else Secrets(words, os.environ)
    try:
        with plan_input.gathered(job, wanted, chosen, os.environ) as gathered:
            made = secrets.hide_within(plan.plan(gathered, compared))
    except UsageError as error:  # it may quote a config's value
        raise type(error)(secrets.hide(str(error)), secrets.hide(error.hint)) from None
    if "out" in parsed.own and chosen.out:  # not autofit.yaml's, which is for results
        _write_page(made, chosen.out)
    sys.stdout.write(as_json(made) if "json" in parsed.own else render(made))
    return Exit.NOTHING_FITS if "check" in parsed.own and made.as_given.verdict is not Fit.FITS else Exit.DONE
