"""A damaged file in a result folder is named, and nothing is changed."""

import json
import os
import random
import subprocess
import sys

import pytest

from autofit.cli.main import main
from autofit.core.errors import UsageError
from autofit.core.facts import Gradient, LoopFacts
from tests.project import ROOT
from tests.unit.results import CONFIG, reused, store


@pytest.fixture
def folder(desk):
    desk.file("x.yaml", CONFIG)
    return store(desk)


@pytest.mark.parametrize(
    ("name", "change", "told"),
    [
        ("result.json", {"knobs": None}, "it has a config, and no knobs"),
        ("result.json", {"notes": None}, "notes cannot be null"),
        ("result.json", {"samples_per_second": "fast"}, 'samples_per_second cannot be "fast"'),
        ("result.json", {"format": None}, "format cannot be null"),
        ("result.json", "null", "it cannot be null"),
        ("result.json", "[" * 100_000, "maximum recursion"),
        ("state.json", "null", "it cannot be null"),
        ("state.json", {"written_for": None}, "written_for cannot be null"),
        ("state.json", "", "Expecting value"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_it_is_named_with_its_fault(desk, folder, name, change, told):
    path = folder.path / name
    text = change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change)
    path.write_text(text)
    with pytest.raises(UsageError) as refusal:
        reused(desk)
    assert str(refusal.value).startswith(f"{path} is damaged: {told}")
    assert path.read_text() == text
    assert folder.run_script.exists()


def places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places(value[key], (*path, key))


def damaged(stored, rng):
    copy = parent = json.loads(json.dumps(stored))
    *outer, last = rng.choice(list(places(copy))[1:])
    for key in outer:
        parent = parent[key]
    parent[last] = rng.choice([None, "text", -1, [], [None], {}, {"a": None}])
    if rng.random() < 0.2:
        del parent[last]
    return json.dumps(copy)


@pytest.mark.parametrize("name", ["result.json", "state.json", "reads/*.json"])
def test_no_wrong_value_gives_a_traceback(desk, folder, name, capsys):
    (path,) = folder.path.glob(name)
    stored = json.loads(path.read_text())
    result = folder.result_file.read_text()
    rng = random.Random(0)
    refused = 0
    for _ in range(int(os.environ.get("DAMAGES", 40))):
        for cached in folder.path.glob("cache/reads-*"):
            cached.unlink()
        folder.result_file.write_text(result)
        path.write_text(damaged(stored, rng))
        assert {main(["show", str(folder), *more]) for more in ([], ["--diff"], ["--json"])} <= {0, 2}
        try:
            reused(desk)
        except UsageError:
            refused += 1
    assert refused


def test_json_is_valid_in_any_locale_and_has_no_nan(desk):
    desk.file("x.yaml", CONFIG)
    notes = ["4 → 1 × é 😀 \udcff"]
    gradient = Gradient(loss=float("nan"), norm=float("inf"), weights=())
    folder = store(desk, notes=notes, loop=LoopFacts(gradient=gradient))
    env = {"LC_ALL": "POSIX", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-m", "autofit", "show", "--json", str(folder)], env=env)
    assert json.loads(printed.decode("ascii"), parse_constant=pytest.fail)["notes"] == notes
