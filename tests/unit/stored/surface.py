"""Prints what users can count on, one promise to a line, as the autofit on PYTHONPATH shows it.

56d8a25/surface.txt is this script's output with that commit on PYTHONPATH.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import tempfile
import typing
from pathlib import Path

import autofit
from autofit.cli.main import main

OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB "
    "of which 1.10 GiB is free. Of the allocated memory 70.00 GiB is allocated by PyTorch, and 7.00 GiB is reserved by "
    "PyTorch but unallocated.\n"
)


def printed(*words):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), contextlib.suppress(SystemExit):
        main(words)
    return output.getvalue()


def command_line():
    yield f"autofit --version prints {printed('--version').split()[0]}"
    for command in re.findall(r"^    (\w+)  ", printed("--help"), re.M):
        yield f"autofit {command}"
        for flag, value in re.findall(r"^  (--[\w-]+)( \S+)?", printed(command, "--help"), re.M):
            yield f"autofit {command} {flag} takes {int(bool(value))}"
    knobs, statuses = printed("launch", "--help").partition("knobs:\n")[2].split("exit status:")
    for knob, values in re.findall(r"^  (\w+) +(.*)", knobs, re.M):
        yield from (f"knob {knob} takes {value}" for value in values.split(", "))
    for meaning in re.findall(r"\d [a-z ]+", " ".join(statuses.split())):
        yield f"exit status {meaning}"
    for template in re.search(r"NAME\s+([\w,\s]+?)\s+\(default", printed("sbatch", "--help"))[1].split(","):
        yield f"template {template.strip()}"


def options_file():
    Path("autofit.yaml").write_text("unheard_of: 1\n")
    choices = re.search(r"The choices are (.*)\.", printed("show"))[1]
    Path("autofit.yaml").unlink()
    return [f"autofit.yaml key {key}" for key in choices.split(", ")]


def keys_of_schema(schema, path):
    for option in schema.get("anyOf", ()):
        yield from keys_of_schema(option, path)
    yield from (f"{path} may be {value}" for value in schema.get("enum", ()))
    if isinstance(schema.get("items"), dict):
        yield from keys_of_schema(schema["items"], path)
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from keys_of_schema(inner, f"{path}.{key}")


def keys_of_value(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys_of_value(item, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            if key != "versions":  # which are of whatever is installed
                yield from keys_of_value(inner, f"{path}.{key}")


def json_keys():
    yield from keys_of_schema(json.loads(Path(autofit.__path__[0], "result.schema.json").read_text()), "json result")
    Path("job.log").write_text(OUT_OF_MEMORY)
    yield from keys_of_value(json.loads(printed("explain", "job.log", "--json")), "json explain")
    yield from keys_of_value(json.loads(printed("doctor", "--json")), "json doctor")


def fields_of(kind, path):
    for argument in typing.get_args(kind):
        yield from fields_of(argument, path)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield f"{path}.{field.name}"
            yield from fields_of(hints[field.name], f"{path}.{field.name}")


def python_names():
    for name in autofit.__all__:
        yield f"python {name}"
        if inspect.isfunction(function := getattr(autofit, name)):
            for parameter in inspect.signature(function).parameters.values():
                bare = parameter.replace(annotation=parameter.empty)
                yield f"python {name}({bare}), {parameter.kind.description}"
    yield from (f"python Status.{status.name} is {status.value}" for status in autofit.Status)
    yield f"python UsageError.hint is the {autofit.UsageError('first', 'second').hint} argument"
    # The plan's JSON is these fields. The result's inner keys are in its schema.
    yield from fields_of(autofit.Plan, "python Plan")
    yield from (f"python Result.{field.name}" for field in dataclasses.fields(autofit.Result))


if __name__ == "__main__":
    os.environ["COLUMNS"] = "200"
    with tempfile.TemporaryDirectory() as empty:
        os.chdir(empty)
        print(*sorted({*command_line(), *options_file(), *json_keys(), *python_names()}), sep="\n")
