"""What counts as a secret, where it is hidden, and who may read a config's copy."""

import json
import os
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autofit.cli.main import main
from autofit.config.access import Access
from autofit.config.editor import RenderedJob
from autofit.core.errors import UsageError
from autofit.secrets.hiding import Secrets, hide_in_config
from autofit.secrets.names import is_secret_name
from autofit.store import run_script
from autofit.store.config_copies import is_on_disk
from autofit.store.folder import ResultFolder

KEY = "q7Zp" + "3kXw9Lm2" + "Vb8Rt5Yc"
SHOW = [sys.executable, "-ISc", "import json, sys; print(json.dumps(sys.argv[1:]))"]


@pytest.mark.parametrize(
    ("words", "variable"),
    [
        ("--slack_token {}", "SLACK_TOKEN"),
        ("--acme_token {}", "ACME_TOKEN"),
        ("--db-pass={}", "DB_PASS"),
        ("--apiKey {}", "API_KEY"),
        ("--maps_key {}", "MAPS_KEY"),
        ("--auth {}", "AUTH"),
        ("+a.b.token={}", "A_B_TOKEN"),
        ("--set a.password={}", "A_PASSWORD"),
        ("""--extra '{{"log": {{"secret": "{}"}}}}'""", "EXTRA_LOG_SECRET"),
        ("--env A=1,MY_TOKEN={}", "MY_TOKEN"),
        ("--db postgres://me:{}@db.invalid/runs", "DB_PASSWORD"),
        ("--repo https://{}@git.invalid/a", "REPO_TOKEN"),
        ("--data https://a.invalid/b?X-Amz-Expires=600000&X-Amz-Signature={}", "DATA_X_AMZ_SIGNATURE"),
        ("--header 'Authorization: Bearer {}'", "HEADER_TOKEN"),
    ],
)
def test_a_flags_secret_gets_a_variable_named_after_it(words, variable):
    command = shlex.split(words.format(KEY))
    secrets = Secrets(command, {"OTHER_PASSWORD": "unrelated-1"})
    assert secrets.needed_by(command) == [f"AUTOFIT_SECRET_{variable}"]
    assert secrets.hide(f"got {KEY}.") == f"got ${{AUTOFIT_SECRET_{variable}}}."


@pytest.mark.parametrize(
    "secret",
    [
        *(prefix + KEY * 2 for prefix in ("sk-", "sk-proj-", "hf_", "ghp_", "github_pat_", "xoxb-", "AIza")),
        "AKIA" + "Q7ZP3KXW9LM2VB8R",
        f"eyJ{KEY}.eyJ{KEY}.{KEY}",
        "https://hooks." + f"slack.com/services/T0/B0/{KEY}",
        "-----BEGIN RSA " + f"PRIVATE KEY-----\n{KEY}\n-----END RSA " + "PRIVATE KEY-----",
    ],
)
def test_a_known_shape_is_hidden_wherever_it_comes_from(secret):
    hide = Secrets([], {}).hide
    assert hide(f"using {secret} now") == "using ${AUTOFIT_SECRET} now"
    assert json.loads(hide(json.dumps(f"using\n{secret}"))) == "using\n${AUTOFIT_SECRET}"


@pytest.mark.parametrize(
    "line",
    ["{{'slack_token': '{}'}}", "Namespace(api_key='{}')", "Command '['t.py', '--token', '{}']'", "db_password: {}"],
)
def test_a_named_secret_in_output_is_hidden_though_the_job_does_not_state_it(line):
    assert Secrets([], {}).hide(line.format(KEY)) == line.format("${AUTOFIT_SECRET}")


@pytest.mark.parametrize(
    "setting",
    [
        *("eos_token=<|endoftext|>", "pad_token=endoftext1", "mask_token=[MASK]", "instance_token=sks-dog"),
        *("placeholder_token=cat-toy", "max_new_tokens=100000", "tokenizer=gpt2-medium", "text_key=content"),
        *("key_padding=longest", "reply_token=assistant", "user_token=<|user|>", "best_key=eval/top1_acc"),
        *("second_pass=backward", "secret_len=100000", "use_dsn=resnet50", "token_file=secrets/hub", "auth=oauth2"),
        *("monkey=capuchin", "model=me/sk-bert-base-uncased-finetuned", "data=hf://datasets/a/b@main"),
        *("image=docker://ubuntu:22.04@sha256:0a1b", "url=http://a.invalid:8080/b@c?revision=0a1b2c3d4e5f"),
    ],
)
def test_words_of_the_trade_are_left_alone(setting):
    name, _, value = setting.partition("=")
    secrets = Secrets([f"--{name}", value], {name.upper(): value}, [{"a": {name: value}}])
    assert not is_secret_name(name)
    assert (secrets.hide(setting), secrets.needed_by([value])) == (setting, [])


def test_paths_placeholders_and_code_are_left_alone():
    environment = {"PWD": "/home/me", "APP_CREDENTIALS": "keys/app.json", "API_KEY": "EMPTY", "HF_TOKEN": "${OTHER}"}
    text = "/home/me keys/app.json EMPTY ${OTHER} login(token=args.hf_token, password=password2.strip())"
    text += " as HTTP bearer authorization; token = self.sp_model.IdToPiece(index)"
    assert Secrets(["--use_auth_token", "true"], environment).hide(text) == text


def test_a_prompts_words_are_left_alone():
    secrets = Secrets([], {}, [{"prompt": "Guess the secret: training data. My password: something."}])
    assert secrets.hide("something in the training data") == "something in the training data"


def test_a_key_that_is_no_name_is_a_secret():
    assert Secrets(["--acme_key", "open-sesame-1"], {}).hide("open-sesame-1") == "${AUTOFIT_SECRET_ACME_KEY}"


def test_a_weak_password_is_hidden_only_where_it_is_one():
    secrets = Secrets(["--password", "ab12", "--db", "postgres://me:postgres@db"], {"MY_SECRET": "tensor"})
    assert secrets.needed_by(["ab12"]) == ["AUTOFIT_SECRET_PASSWORD"]
    assert secrets.hide("password='ab12' at ab12") == "password='${AUTOFIT_SECRET_PASSWORD}' at ab12"
    assert secrets.hide("postgres://me:postgres@db") == "postgres://me:${AUTOFIT_SECRET_DB_PASSWORD}@db"
    assert secrets.hide("tensor in safetensors") == "${MY_SECRET} in safetensors"


def test_a_key_of_several_lines_is_hidden_line_by_line():
    assert Secrets([], {"SSH_KEY": f"{KEY}\n{KEY[::-1]}\n"}).hide(f"  {KEY[::-1]}\n") == "  ${SSH_KEY}\n"


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.text("aZ9 $`'\"\\;*#!é%&=/{-", max_size=6),
    st.sampled_from([("--slack_token", "{}"), ("--slack-token={}",), ("slack.token={}",)]),
)
def test_any_secret_stays_out_of_scripts_and_logs_and_the_same_command_runs(desk, odd, form):
    secret = f"Left1{odd}2Right"
    words = ["--lr", "1", *(word.format(secret) for word in form), "--out", "a b"]
    secrets = Secrets(words, {})
    script = run_script.render(RenderedJob(command=SHOW + words, environment={}), {}, desk.path, secrets, "Title")
    record = secrets.hide(json.dumps({"error": f"{secret} {secret!r} {json.dumps(secret)}"}))
    assert "Left1" not in script + record and "2Right" not in script + record
    assert json.loads(record)["error"].count("${AUTOFIT_SECRET_SLACK_TOKEN}") == 3
    assert secrets.hide(record) == record
    desk.file("run.sh", script)
    shown = subprocess.check_output(["/bin/sh", "run.sh"], env={"AUTOFIT_SECRET_SLACK_TOKEN": secret})
    assert json.loads(shown) == words


def test_sruns_options_hold_no_secret(desk):
    tasks = run_script.Tasks(count=2, srun=[f"--export=ALL,HF_TOKEN={KEY}"])
    script = run_script.render(RenderedJob(command=["true"], environment={}), {}, desk.path, Secrets([], {}), "", tasks)
    assert "--export=ALL,HF_TOKEN=" in script and KEY not in script


def test_a_jobs_secrets_include_its_configs_at_any_depth(desk):
    desk.file(
        "c.yaml", "a:\n  hooks:\n    - {slack_token: first-one}\n  db: mysql://me:second%21@db\npassword: 7654321\n"
    )
    hidden = desk.job("python t.py --config c.yaml").secrets.hide("first-one second! 7654321 0.7654321")
    names = ("A_HOOKS_SLACK_TOKEN", "A_DB_PASSWORD", "PASSWORD")
    assert hidden.split() == [*(f"${{AUTOFIT_SECRET_{name}}}" for name in names), "0.7654321"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", 'a: 1\npassword: "open sesame\n'),
        ("c.yaml", "a: 1\npassword: open: sesame\n"),
        ("c.yaml", "a: 1\npassword: *sesame\n"),
        ("c.yaml", "a: 1\n\tdb: mysql://me:sesame@db\n"),
        ("c.json", '{"a": 1,\n"password" "sesame"}'),
        ("c.json", '{"a": 1,\n“api_key”: “sesame”}'),
    ],
)
def test_an_error_does_not_quote_a_lines_secret(desk, name, text):
    desk.file(name, text)
    with pytest.raises(UsageError, match="line 2") as error:
        desk.job(f"python t.py --config {name}")
    assert "sesame" not in str(error.value) and "…" in str(error.value)


def test_included_configs_and_hydras_count_too(desk):
    desk.file("own/c.yaml", "base: base.yaml\nmissing: none.yaml\n")
    desk.file("own/base.yaml", "again: c.yaml\nlogin: creds.json\ndb_pass: first-one\n")
    desk.file("creds.json", '{"password": "second-one"}')
    desk.file("t.py", '@hydra.main(config_path="conf")\ndef main(config): ...\n')
    desk.file("conf/log/slack.yaml", "token: third-one\n")
    hidden = desk.job("python t.py --config own/c.yaml").secrets.hide("first-one second-one third-one")
    assert hidden == "${AUTOFIT_SECRET_DB_PASS} ${AUTOFIT_SECRET_PASSWORD} ${AUTOFIT_SECRET_TOKEN}"


def test_a_reference_stays_in_a_shown_line():
    assert hide_in_config("--hf_token=${HF_TOKEN}") == "--hf_token=${HF_TOKEN}"


def test_an_error_does_not_quote_the_commands_secret(desk, capfd):
    assert main(["plan", "--gpus", "https://me:sesame1@a.invalid", "--model", "m"]) == 2
    said = capfd.readouterr().err
    assert "a.invalid" in said and "sesame1" not in said


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_explain_does_not_repeat_a_secret(desk, capfd, form):
    desk.file("c.yaml", "db_pass: open-sesame\n")
    desk.file("log", 'Traceback (most recent call last):\n  File "t.py", line 1\nValueError: open-sesame is refused\n')
    assert main(["explain", "log", *form, "--", "python", "t.py", "--config", "c.yaml"]) == 0
    assert "ValueError: ${AUTOFIT_SECRET_DB_PASS} is refused" in capfd.readouterr().out


def test_an_sbatch_script_reads_its_secrets_from_the_environment(desk, capfd):
    assert main(["sbatch", "t.py", "--slack_token", KEY]) == 0
    script, said = capfd.readouterr()
    assert KEY not in script and "export AUTOFIT_SECRET_SLACK_TOKEN" in said
    desk.file("bin/autofit", '#!/bin/sh\necho "$@"\n')
    os.chmod("bin/autofit", 0o755)
    env = {"PATH": f"{desk.path}/bin:{os.defpath}", "AUTOFIT_SECRET_SLACK_TOKEN": KEY}
    assert (
        subprocess.check_output(["bash", "-c", script], env=env, text=True)
        == f"launch --recover 3 t.py --slack_token {KEY}\n"
    )


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def job_with_config(desk, mode, folder_mode=0o755):
    desk.file("own/c.yaml", "per_device_train_batch_size: 8\n")
    os.chmod("own/c.yaml", mode)
    os.chmod("own", folder_mode)
    return desk.job("torchrun --nproc_per_node 2 t.py --config own/c.yaml")


@pytest.mark.parametrize(
    ("mode", "folder_mode", "wanted"),
    [(0o600, 0o755, 0o600), (0o400, 0o755, 0o400), (0o664, 0o755, 0o664), (0o644, 0o700, 0o600), (0o644, 0o750, 0o640)],
)
def test_a_copy_can_be_read_by_those_who_can_read_the_original(desk, mode, folder_mode, wanted):
    written = desk.write(job_with_config(desk, mode, folder_mode), micro_batch=4)
    assert mode_of("out/c.yaml") == wanted
    assert is_on_disk(written)


def test_a_generated_file_is_as_private_as_the_jobs_config(desk):
    desk.write(job_with_config(desk, 0o600), sharding="zero2")
    assert mode_of("out/deepspeed.json") == 0o600


def test_another_group_gets_only_what_everybody_gets():
    assert [Access(mode, group=1).mode_in(2) for mode in (0o640, 0o664)] == [0o600, 0o644]


def test_copies_follow_when_only_the_originals_mode_changes(desk):
    job = job_with_config(desk, 0o644)
    desk.write(job)
    folder = ResultFolder(Path("result"))
    folder.lock(on_wait=pytest.fail)
    desk.file("result/trials/2/config/c.yaml", "")
    os.chmod("result/trials/2/config/c.yaml", 0o644)
    for mode, of_trial in [(0o644, 0o644), (0o600, 0o600), (0o644, 0o600)]:
        os.chmod("own/c.yaml", mode)
        folder.place_config(lambda home: job.write(desk.problem.given, desk.problem, home))
        assert (mode_of("result/config/c.yaml"), mode_of("result/trials/2/config/c.yaml")) == (mode, of_trial)
