import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.facts import Facts
from autofit.core.options import Options
from autofit.secrets.hiding import Secrets
from autofit.store import fingerprint, run_script
from autofit.store.folder import ResultFolder, State
from autofit.tuning import warm_start
from autofit.tuning.context import Context
from tests.unit.test_search import World

CONFIG = "data: rows.txt\nmax_length: 8\nlearning_rate: 1\nrun_name: a\nseed: 1\nmax_steps: 5\noutput_dir: one\n"


def changes(before, after):
    return [change.what for change in fingerprint.differences(before, after)]


def parts(desk, line="python t.py x.yaml", **options):
    return Context(desk.job(line), Options(**options)).fingerprint(())


@pytest.fixture
def before(desk):
    desk.file("x.yaml", CONFIG)
    desk.file("rows.txt", "rows")
    return parts(desk)


def test_what_cannot_change_memory_or_speed_is_left_out(desk, before):
    desk.file(
        "x.yaml", "# new\n" + CONFIG.replace("1", "2").replace(": a", ": b").replace("5", "6").replace("one", "two")
    )
    desk.file("two/checkpoint-1/x", "")
    assert (
        parts(desk, "python t.py x.yaml --resume_from_checkpoint two", pins={"micro_batch": (1,)}, headroom=0.1)
        == before
    )


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("x.yaml", CONFIG.replace("8", "9"), "x.yaml: max_length (8 → 9)"),
        ("rows.txt", "ROWS", "the contents of rows.txt"),
        ("t.py", "# edited", "the contents of t.py"),
    ],
)
def test_a_change_is_told_in_words(desk, before, name, text, told):
    desk.file(name, text)
    assert changes(before, parts(desk)) == [told]


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text("a $`'\"\\\n;*#!é-", max_size=8), min_size=1, max_size=4))
def test_users_text_stays_text_in_run_sh(desk, words):
    show = [sys.executable, "-Sc", "import os, sys; print(ascii([os.environ['X'], *sys.argv[1:]]))"]
    written = RenderedJob(command=show + words, environment={"X": words[0]})
    desk.file("a b/run.sh", run_script.render(written, {}, desk.path / "a b", Secrets([], {}), "Title"))
    shown = subprocess.run(["sh", desk.path / "a b/run.sh"], cwd="/", capture_output=True, text=True).stdout
    assert shown.strip() == ascii([words[0], *words])


def test_secrets_become_references_that_run_sh_fills_in(desk):
    command = ["echo", "--hf_token", "from-the-env", "--api-key=typed-here", "--eos_token", "<|end|>"]
    secrets = Secrets(command, {"HF_TOKEN": "from-the-env", "TOKENIZERS_PARALLELISM": "falsely"})
    assert secrets.hide("from-the-env falsely") == "${HF_TOKEN} falsely"
    script = run_script.render(RenderedJob(command=command, environment={}), {}, desk.path, secrets, "Title")
    assert "from-the-env" not in script
    assert "typed-here" not in script
    desk.file("run.sh", script)
    env = {"HF_TOKEN": "one", "AUTOFIT_SECRET_API_KEY": "two", "PATH": "/usr/bin:/bin"}
    shown = subprocess.run(["sh", "run.sh"], env=env, capture_output=True, text=True).stdout
    assert shown == "--hf_token one --api-key=two --eos_token <|end|>\n"


def test_files_that_a_training_uses_are_not_overwritten(desk):
    folder = ResultFolder(Path("result"))
    folder.lock(on_wait=pytest.fail)

    def place(text):
        return folder.place_config(
            lambda home: RenderedJob(command=[], environment={}, folder=home, files={"x.yaml": text})
        )

    assert place("unused").folder == place("lr: 1").folder == folder.path / "config"
    folder.hold_config(place("lr: 1"))
    assert place("lr: 2").folder == folder.path / "config-2"
    assert (folder.path / "config/x.yaml").read_text() == "lr: 1"


@pytest.mark.parametrize(
    ("files", "size", "expected"),
    [
        (["optimizer.pt"], 2, (2, 4, "none")),
        (["global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt"], 4, (4, 2, "zero3")),
        (["optimizer.pt"], 16, (8, 1, "none")),
    ],
)
def test_a_named_checkpoint_tells_the_split_and_engine_that_wrote_it(desk, files, size, expected):
    for name in files:
        desk.file(f"old/checkpoint-5/{name}", "")
    desk.file("old/checkpoint-5/trainer_state.json", f'{{"train_batch_size": {size}}}')
    context = Context(desk.job("python t.py --output_dir new --resume_from_checkpoint old/checkpoint-5"), Options())
    resumed = context.resumed(Facts(), Candidate(micro_batch=8, accumulation=1))
    assert (resumed.micro_batch, resumed.accumulation, resumed.sharding) == expected


def test_a_checkpoint_folder_may_be_the_model_and_a_log_file_is_no_input(desk):
    desk.file("train.log", "one")
    before = parts(desk, "python t.py --ckpt_dir 1b --log_file train.log")
    desk.file("train.log", "two")
    after = parts(desk, "python t.py --ckpt_dir 70b --log_file train.log")
    assert changes(before, after) == ["--ckpt_dir (1b → 70b)"]


def test_trials_of_the_same_model_beside_the_folder_warm_the_start_and_damaged_folders_do_not_matter(tmp_path):
    world = World(1)
    world.tune()
    for name, ranks in (("same", world.problem.topology.ranks), ("wider", 64), ("damaged", 0)):
        folder = ResultFolder(tmp_path / name)
        folder.lock(on_wait=pytest.fail)
        folder.write_state(State())
        facts = dataclasses.replace(
            world.problem.facts, device=dataclasses.replace(world.problem.facts.device, world_size=ranks)
        )
        for trial in world.trials:
            folder.start_trial()
            folder.write_trial(dataclasses.replace(trial, facts=facts))
    (tmp_path / "damaged/state.json").write_text("null")
    (found,) = warm_start.find(ResultFolder(tmp_path / "new"), world.problem, [])
    assert {o.memory for o in found.outcomes} == {o.memory for trial in world.trials for o in trial.outcomes} - {None}
    assert warm_start.find(ResultFolder(tmp_path / "same"), world.problem, world.trials) == []


def test_one_script_with_two_models_has_two_folders_and_an_older_result_keeps_its_own(desk):
    def folder(model):
        return fingerprint.default_folder(desk.job(f"python t.py --model_name_or_path {model} --learning_rate 1"))

    without_model = fingerprint.default_folder(desk.job("python t.py"))
    assert len({folder("org/small-model"), folder("org/large-model"), without_model}) == 3
    desk.file(f"{without_model}/result.json", '{"fingerprint": {"--model_name_or_path": "org/small-model"}}')
    assert (folder("org/small-model") == without_model, folder("org/large-model") == without_model) == (True, False)


@pytest.mark.parametrize(
    ("text", "matters"),
    [
        *((f"{key}: VALUE", False) for key in ("name", "log_every", "save_every", "eval_interval", "port")),
        ("wandb:\n  name: VALUE", False),
        ("model:\n  name: VALUE", True),
        ("dataset:\n  name: VALUE", True),
        ("accumulation:\n  steps: VALUE", True),
        ("accumulate_every: VALUE", True),
    ],
)
def test_names_and_intervals_are_left_out_unless_they_are_the_models_or_the_batchs(desk, text, matters):
    found = []
    for value in ("1", "2"):
        desk.file("x.yaml", text.replace("VALUE", value))
        found.append(parts(desk))
    assert (found[0] != found[1]) is matters


def test_no_text_of_a_setting_is_stored(desk):
    desk.file("x.yaml", "endpoint: https://example.org/x?code=opensesame\nphrase: opensesame\nmax_length: 2048\n")
    assert "opensesame" not in str(parts(desk))
    assert parts(desk)["x.yaml: max_length"] == "2048"
