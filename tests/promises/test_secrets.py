"""A whole tuning of a job that has secrets everywhere, and prints them."""

import json
import stat

from tests.project import QUIET

AS_IT_IS = "--pin micro_batch=8 --pin checkpointing=off --pin padding=usual --pin optimizer=own"
SECRETS = {
    "key": "sk-" + "q7Zp3kXw9Lm2" * 3,
    "password": "open-" + "sesame9",
    "signature": "0a1b2c3d" * 4,
    "token": "from-the-" + "config",
    "flag": "from-the-" + "command",
    "variable": "from-the-" + "environment",
}
CONFIG = """\
judge: {key}
database: postgres://me:{password}@db.invalid/runs
data:
  - https://bucket.invalid/a.jsonl?X-Amz-Expires=600&X-Amz-Signature={signature}
notify:
  slack_token: {token}
eos_token: endoftext
"""
SCRIPT = """
import argparse, os, torch, transformers as t, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--config")
parser.add_argument("--slack_token")
own, rest = parser.parse_known_args()
config = yaml.safe_load(open(own.config))
print("settings:", own.slack_token, os.environ["MY_API_KEY"], *config.values())
args = t.HfArgumentParser(t.TrainingArguments).parse_args_into_dataclasses(rest)[0]
shape = dict(vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
t.set_seed(0)
model = t.LlamaForCausalLM(t.LlamaConfig(**shape, use_cache=False, job=config))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (96, 64))]
t.Trainer(model, args, train_dataset=rows).train()
"""


def test_secrets_are_only_in_the_configs_private_copies(project):
    project.write("talks.py", SCRIPT)
    project.write("private.yaml", CONFIG.format(**SECRETS))
    (project.path / "private.yaml").chmod(0o600)
    job = f"python talks.py --config private.yaml --slack_token {SECRETS['flag']} {QUIET} --max_steps 2"
    ran = project.autofit(f"tune {AS_IT_IS} -- {job}", MY_API_KEY=SECRETS["variable"])
    assert (ran.result["status"], ran.result["launches"]) == ("vetted", 2)

    result = project.path / "result"
    copies = [result / "config/private.yaml", result / "trials/2/config/private.yaml"]
    for copy in copies:
        assert (copy.read_text(), stat.S_IMODE(copy.stat().st_mode)) == (project.read("private.yaml"), 0o600)
    log = project.read("result/trials/1/log.txt")
    assert "settings: ${AUTOFIT_SECRET_SLACK_TOKEN} ${MY_API_KEY} ${AUTOFIT_SECRET_JUDGE}" in log
    assert "endoftext" in log
    assert json.loads(project.read("result/trials/1/model.json"))["job"]["eos_token"] == "endoftext"
    assert "AUTOFIT_SECRET_SLACK_TOKEN" in project.run(["result/run.sh"], expect=None).err
    trained = project.run(["result/run.sh"], AUTOFIT_SECRET_SLACK_TOKEN=SECRETS["flag"], MY_API_KEY="another")
    assert f"settings: {SECRETS['flag']} another {SECRETS['key']}" in trained.out

    behind_links = [copy.resolve() for copy in copies]
    others = (path for path in result.rglob("*") if path.is_file() and path.resolve() not in behind_links)
    texts = {str(path.relative_to(result)): path.read_text(errors="replace") for path in others}
    texts |= {"stdout": ran.out, "stderr": ran.err}
    assert "report.html" in texts
    leaks = {where: [kind for kind, secret in SECRETS.items() if secret in text] for where, text in texts.items()}
    assert {where: kinds for where, kinds in leaks.items() if kinds} == {}
