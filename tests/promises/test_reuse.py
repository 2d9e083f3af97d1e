"""A stored result is reused for the job that it measured, and after any other change it is confirmed first."""

import json
import os
import shutil

import pytest

from autofit.core.options import Options
from autofit.job.job import Job
from autofit.tuning import reuse
from autofit.tuning.context import Context
from tests.project import ROOT, Project, cpu_environment

READS = """
import glob, json, os, pathlib, subprocess, yaml
parser.add_argument("--pattern")
parser.add_argument("--files")
parser.add_argument("--folder")
parser.add_argument("--config")
parser.add_argument("--extra", default="extra/rows.bin")
parser.add_argument("--exp_file")
parser.add_argument("--ckpt_root")
more = parser.parse_known_args()[0]
for path in [*glob.glob(more.pattern), *more.files.split(",")]:
    open(path).read()
yaml.safe_load(open(yaml.safe_load(open(more.config))["include"]))
json.loads(pathlib.Path("shapes.json").read_text())
os.path.exists("overrides.txt")
open(".env"), open("cache/train.bin"), open(more.exp_file), os.makedirs(more.ckpt_root, exist_ok=True)
os.environ.get("CROP"), os.getenv("LORA_RANK"), os.getenv("SLURM_JOB_ID"), os.getenv("LEARNING_RATE")
subprocess.run(["true", "plain-" + "password", "tool.cfg"])
import outside
late = lambda: __import__("late")
"""
FILES = {
    "shards/a.txt": "short",
    "one.txt": "short",
    "two.txt": "short",
    "extra/rows.bin": "short",
    "images/cats/1.png": "short",
    "job.yaml": "include: base.yaml\nname: first\n",
    "base.yaml": "length: 8\nlearning_rate: 1\nbatch_size: 8\nname: gpt2\n",
    "shapes.json": '{"length": 8}',
    ".env": "LENGTH=8",
    "cache/train.bin": "short",
    "tool.cfg": "short",
    "small.txt": "",
    "large.txt": "",
    "late.py": "LENGTH = 8\n",
    "../library/outside.py": "LENGTH = 8\n",
}
FLAGS = "--pattern shards/*.txt --files one.txt,two.txt --folder images --config job.yaml --max_steps 12"
FLAGS += " --cache_dir cache --exp_file small.txt --ckpt_root saved/one"
JOB = f"python reader.py {FLAGS} --model small --log_every 1 --save_every 5 --name first --max_grad_norm 1"
LIMIT = 2.7 * 2**20
TUNE = f"tune --memory-limit {LIMIT:.0f}B --"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    home = tmp_path_factory.mktemp("tuned")
    project = Project(home / "my project", cpu_environment())
    for name, text in FILES.items():
        project.write(name, text)
    script = project.read("habits.py").replace("habits = ", READS + "habits = ")
    project.write("reader.py", script.replace("    logits = model(", "    late()\n    logits = model("))
    result = project.autofit(f"{TUNE} {JOB}", PYTHONPATH="../library", CROP="512").result
    assert (result["status"], result["knobs"]["micro_batch"]) == ("vetted", 1)
    assert "the script reads CROP from its environment; set the same for run.sh" in result["notes"]
    return home


@pytest.fixture
def copy(tuned, tmp_path):
    """In another place, with other dates, as a colleague has it."""
    shutil.copytree(tuned, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    return Project(tmp_path / "copy/my project", {**cpu_environment(), "PYTHONPATH": "../library", "CROP": "512"})


def changes(project, monkeypatch, line=JOB, **env):
    monkeypatch.chdir(project.path)
    words = line.split()
    job = Job([shutil.which("python", path=project.env["PATH"]), *words[1:]], {**project.env, **env}, {})
    context = Context(job, Options(out=project.path / "result", memory_limit_bytes=round(LIMIT)))
    return {change.what for change in reuse.best_match(context, context.folder.read_result()).changes}


@pytest.fixture
def in_place(tuned):
    """For changes that leave the folder as it was."""
    return Project(tuned / "my project", {**cpu_environment(), "PYTHONPATH": "../library", "CROP": "512"})


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("shards/a.txt", "longer rows", "the contents of shards/a.txt"),
        ("shards/b.txt", "longer rows", "the files in shards"),
        ("two.txt", "longer rows", "the contents of two.txt"),
        ("extra/rows.bin", "longer rows", "the contents of extra/rows.bin"),
        ("images/cats/1.png", "SHORT", "the contents of images/cats/1.png"),
        ("base.yaml", FILES["base.yaml"].replace("length: 8", "length: 9"), "the contents of base.yaml"),
        ("shapes.json", '{"length": 9}', "the contents of shapes.json"),
        ("base.yaml", FILES["base.yaml"].replace("gpt2", "gpt2-xl"), "the contents of base.yaml"),
        (".env", "LENGTH=9", "the contents of .env"),
        ("cache/train.bin", "longer", "the contents of cache/train.bin"),
        ("tool.cfg", "longer", "the contents of tool.cfg"),
        ("overrides.txt", "", "the contents of overrides.txt"),
        ("late.py", "LENGTH = 9\n", "the contents of late.py"),
        ("../library/outside.py", "LENGTH = 9\n", "library/outside.py"),
    ],
)
def test_a_change_to_what_the_job_read_is_noticed(in_place, monkeypatch, name, text, told):
    path = in_place.path / name
    before = path.stat() if path.exists() else None
    try:
        in_place.write(name, text)
        if before:  # as `cp -p` and rsync leave it
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        (found,) = changes(in_place, monkeypatch)
        assert found.endswith(told)
    finally:
        in_place.write(name, FILES[name]) if before else path.unlink()


def test_variables_count_if_the_job_read_them(in_place, monkeypatch):
    assert changes(in_place, monkeypatch, CROP="4096") == {"the variable CROP"}
    assert changes(in_place, monkeypatch, LORA_RANK="64") == {"the variable LORA_RANK"}
    assert changes(in_place, monkeypatch, UNREAD="1", SLURM_JOB_ID="77001", LEARNING_RATE="2") == set()
    assert changes(in_place, monkeypatch, PYTHONPATH="") == {"where PYTHONPATH finds outside.py"}
    assert "512" not in json.loads(next(in_place.path.glob("result/reads/*.json")).read_text())["variables"].values()


def test_what_the_job_gives_to_another_program_is_not_stored_unless_it_is_a_file(in_place):
    stored = b"".join(path.read_bytes() for path in in_place.path.glob("result/**/*") if path.is_file())
    assert b"tool.cfg" in stored
    assert b"plain-password" not in stored


def test_settings_that_look_harmless_count_where_the_job_shows_that_they_are_not(in_place, monkeypatch):
    assert changes(in_place, monkeypatch, JOB.replace("small.txt", "large.txt")) == {"--exp_file"}
    assert changes(in_place, monkeypatch, f"{JOB} --warmup_steps 80") == {"the loop's length or warm-up"}


def test_what_is_known_not_to_matter_needs_no_launch(copy, monkeypatch):
    copy.write("job.yaml", FILES["job.yaml"].replace("first", "second"))
    copy.write("base.yaml", FILES["base.yaml"].replace("rate: 1", "rate: 2"))
    copy.write("slurm-1.out", "a log")
    line = JOB.replace("every 1", "every 10").replace("every 5", "every 50").replace("first", "second")
    line = line.replace("saved/one", "saved/two") + " --lr 0.5 --seed 3 --output_dir elsewhere"
    assert changes(copy, monkeypatch, line) == set()
    copy.write("../library/outside.py", "# moved with the project, and then edited")
    assert len(changes(copy, monkeypatch, line)) == 1


def test_after_another_change_one_launch_confirms_the_stored_winner(copy):
    launches = len(copy.trials())
    copy.write("shards/a.txt", "longer rows")
    ran = copy.autofit(f"{TUNE} {JOB.replace('norm 1', 'norm 2')}")
    assert "--max_grad_norm (1 → 2), the contents of shards/a.txt" in ran.err
    assert [trial["request"]["purpose"] for trial in copy.trials()[launches:]] == ["confirm"]
    assert (ran.result["status"], ran.result["launches"], "gradients" in ran.result["checked"]) == ("vetted", 1, True)
    assert "reusing" in copy.autofit(f"{TUNE} {JOB.replace('norm 1', 'norm 2')}").err

    copy.write("shards/a.txt", FILES["shards/a.txt"])
    assert "reusing" in copy.autofit(f"{TUNE} {JOB}").err  # the first result was kept
    assert len(copy.trials()) == launches + 1


def test_a_change_that_makes_the_split_matter_is_not_confirmed(copy):
    vetted = [copy.read(f"result/{name}") for name in ("run.sh", "result.json", "report.html", "config/job.yaml")]
    ran = copy.autofit(f"{TUNE} {JOB} --habit scales_lr", expect=3)
    assert "a new search begins, since the base learning rate follows the split" in ran.err
    assert vetted == [
        copy.read(f"result/{name}") for name in ("run.sh", "result.json", "report.html", "config/job.yaml")
    ]
    assert json.loads(copy.read("result/unvetted/result.json"))["status"] == "nothing_fits"
    assert not (copy.path / "result/unvetted/run.sh").exists()


def test_an_edited_result_is_never_run(copy):
    launches, stored = len(copy.trials()), json.loads(copy.read("result/result.json"))
    copy.write("result/result.json", json.dumps({**stored, "knobs": {**stored["knobs"], "micro_batch": 64}}))
    assert "has been edited" in copy.autofit("show result").err
    ran = copy.autofit(f"{TUNE} {JOB}")
    assert "result.json has been edited" in ran.err
    assert (ran.result["knobs"], len(copy.trials())) == (stored["knobs"], launches)
    assert "--batch_size 1 --grad_accum 32" in copy.read("result/run.sh")


def test_a_result_without_a_record_of_what_was_read_is_confirmed_and_not_searched_for(copy):
    """As release 0.1 stored it."""
    launches, stored = len(copy.trials()), json.loads(copy.read("result/result.json"))
    first_keys = json.loads((ROOT / "tests/unit/stored/result.json").read_text())
    copy.write("result/result.json", json.dumps({key: stored[key] for key in first_keys}))
    for name in ("reads", "earlier", "cache"):
        shutil.rmtree(copy.path / "result" / name)
    result = copy.autofit(f"{TUNE} {JOB}").result
    assert [trial["request"]["purpose"] for trial in copy.trials()[launches:]] == ["confirm", "split_check"]
    assert (result["knobs"], "gradients" in result["checked"]) == (stored["knobs"], True)


def test_a_file_that_the_script_looks_for_beside_its_config_is_beside_the_copy_too(tmp_path):
    project = Project(tmp_path / "project", cpu_environment())
    beside = """
import os
parser.add_argument("--config")
path = os.path.join(os.path.dirname(parser.parse_known_args()[0].config), "tokens.txt")
args.tokens = int(open(path).read()) if os.path.exists(path) else 16
print("tokens:", args.tokens)
"""
    project.write("beside.py", project.read("habits.py").replace("habits = ", beside + "habits = "))
    project.write("settings/job.yaml", "seed: 1\n")
    project.write("settings/tokens.txt", "32")
    pins = "--pin micro_batch=4 --pin checkpointing=off"
    result = project.autofit(f"tune {pins} -- python beside.py --config settings/job.yaml --max_steps 2").result
    assert "tokens: 32" in project.read(f"result/trials/{result['confirmed_in_trial']}/log.txt")
    assert "tokens: 32" in project.run(["result/run.sh"]).out
