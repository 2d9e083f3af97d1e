"""`autofit sbatch`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

from autofit.cli import arguments, options, sbatch_arguments
from autofit.cluster import templates
from autofit.cluster.batch import directives
from autofit.cluster.batch.directives import Option
from autofit.cluster.batch.request import Container, Request, Setup
from autofit.cluster.batch.script import Script
from autofit.core.errors import Exit, UsageError


def run(words: list[str]) -> int:
    split = sbatch_arguments.split(words)
    own = sbatch_arguments.parser().parse_args(split.own)
    for name, values in vars(own).items():
        if isinstance(values, list) and "" in values:
            raise UsageError(f"--{name.replace('_', '-')} is empty", "give it a value, or leave it out.")
    with _in_working_folder(split.sbatch):
        script = Script(_request(own, split))
        text = script.text()
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    for note in script.notes:
        print(f"autofit: {note}", file=sys.stderr)
    return Exit.DONE


@contextlib.contextmanager
def _in_working_folder(sbatch_options: list[Option]) -> Iterator[None]:
    """The job's relative paths start at --chdir. That is made absolute, since a script may submit itself from there."""
    here = os.getcwd()
    folder = dict(sbatch_options).get("chdir")
    if folder:
        sbatch_options.append(Option("chdir", os.path.abspath(folder)))
    with contextlib.suppress(OSError):  # it may be only on the nodes
        os.chdir(folder or here)
    try:
        yield
    finally:
        os.chdir(here)


def _request(own: argparse.Namespace, split: sbatch_arguments.Words) -> Request:
    template = own.template
    if template is not None:
        template = template.lower().replace("-", "_").removesuffix(".sbatch")
        templates.check_name(template)
    training_time = _last(own.training_time)
    if training_time:
        directives.check_form("training-time", training_time, directives.TIME)
        if template != "tune_then_train":
            raise UsageError(
                "there is no use for --training-time without a second job", "add --template tune_then_train."
            )
    # With an option of its own, `parse` does without a job.
    parsed = arguments.parse("sbatch", split.launch, {"--template": ("NAME", "")})
    read = options.read(parsed.own)  # a slip would otherwise show only after the wait in the queue
    venv = _last(own.activate)
    return Request(
        template=template,
        sbatch_options=split.sbatch,
        options=parsed.own_words,
        job=parsed.command[2:] if parsed.implied else parsed.command,
        is_command=not parsed.implied,
        written_folders=[folder for folder in (read.out, read.scratch) if folder],
        setup=Setup(
            modules=[name for listed in own.module_load for name in listed.replace(",", " ").split()],
            sources=list(map(_as_path, own.source)),
            conda=_last(own.conda),
            venv=venv and os.path.expanduser(venv).removesuffix("/bin/activate"),
        ),
        container=_container(own, template),
        training_time=training_time,
    )


def _container(own: argparse.Namespace, template: str | None) -> Container | None:
    if own.container_image and (own.image or template == "apptainer"):
        raise UsageError("--container-image is for Pyxis, and the other for Apptainer", "give one of them.")
    image = _last(own.image + own.container_image)
    binds = [path for listed in own.bind + own.container_mounts for path in listed.split(",") if path]
    if template not in templates.CONTAINERS:
        if not image:
            if binds or own.container_option:
                raise UsageError("there is no container", "name its image with --image or --container-image.")
            return None
        template = "pyxis" if own.container_image else "apptainer"
    if image and template == "pyxis" and (os.path.isfile(image) or image.endswith(".sqsh")):
        image = _as_path(image)
    return Container(template=template, image=image, binds=binds, options=own.container_option)


def _as_path(name: str) -> str:
    """`source` would look a bare name up in PATH, and Pyxis in a registry."""
    path = os.path.expanduser(name)
    return path if path.startswith(("/", "./", "../")) else f"./{path}"


def _last(values: list[str]) -> str | None:
    return values[-1] if values else None
