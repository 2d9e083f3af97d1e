import json
import subprocess
import sys

import jsonschema
import pytest

import autofit
from autofit.doctor import examine
from autofit.secrets.hiding import hide_in_config
from scripts import write_schema
from tests.project import ROOT

SCHEMA = json.loads(write_schema.PATH.read_text())
STORED = ROOT / "tests/unit/stored"


def test_the_schema_is_up_to_date():
    assert write_schema.PATH.read_text() == write_schema.text(), "run python -m scripts.write_schema"


def test_a_result_of_the_first_release_opens_whole_and_suits_the_schema():
    stored = json.loads((STORED / "result.json").read_text())
    jsonschema.validate(stored, SCHEMA)
    result = autofit.read_result(STORED)
    assert (result.status, result.knobs, result.command) == (autofit.Status.VETTED, stored["knobs"], stored["command"])
    for broken in ({"status": "fine"}, {"launches": "3"}, {"checked": ["all"]}, {"format": 2}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(stored | broken, SCHEMA)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: autofit.tune("python none.py"), "there is no script none.py"),
        (lambda: autofit.tune(["t.py"], pin={"sharding": ["zero2", "zero4"]}), "no value 'zero4'"),
        (lambda: autofit.tune("t.py", memory_limit=0), "'0B' is not a size"),
        (lambda: autofit.plan(gpus="8xA100"), "nothing to plan"),
        (lambda: autofit.read_result("nowhere"), "there is no result"),
    ],
)
def test_wrong_usage_raises_with_the_cause_and_a_hint(desk, call, cause):
    with pytest.raises(autofit.UsageError, match=cause) as raised:
        call()
    assert raised.value.hint.endswith(".")


def test_importing_autofit_loads_nothing_else():
    code = "import autofit, sys; print([name for name in sys.modules if name.startswith('autofit.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("versions", "told"),
    [
        ({"deepspeed": "0.17.5"}, None),
        ({"deepspeed": "0.17.6"}, "wrong gradients"),
        ({"deepspeed": "0.18.2+abc"}, "wrong gradients"),
        ({"deepspeed": "0.18.3"}, None),
        ({"transformers": "4.45.2"}, "transformers>=4.46"),
        ({"torch": "2.3.1"}, "torch>=2.4"),
        ({"transformers": "5.0.0", "bitsandbytes": "0.45"}, "experts"),
    ],
)
def test_the_doctor_knows_bad_versions(versions, told):
    found = [trouble.cause for trouble in examine.bad_versions({"torch": "2.10.0", "accelerate": "1.0.1", **versions})]
    assert len(found) == bool(told) and all(told in cause for cause in found)


def test_the_doctor_reads_the_allocation_and_what_packages_ask_of_each_other(tmp_path):
    (tmp_path / "torch-1.13.0.dist-info").mkdir()
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": "0", "SLURM_MEM_PER_NODE": "512", "SLURM_JOB_NUM_NODES": "2"}
    found = examine.examine(job | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""})
    assert (found.slurm_job, found.nodes, found.host_limit_bytes, found.gpus) == ("7", 2, 512 * 2**20, [])
    assert any(trouble.cause.startswith("accelerate") and "1.13.0" in trouble.cause for trouble in found.troubles)
    flash = next(own for own in found.knobs if own.value == "flash")
    assert (flash.offered, flash.reason, flash.install) == (
        False,
        "it needs a GPU",
        "pip install flash-attn --no-build-isolation",
    )


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (" hub_token: abc", " hub_token: …"),
        ('{"lr":1,"wandb_api_key":"a b","bs":8}', '{"lr":1,"wandb_api_key":…,"bs":8}'),
        ("wandb: {api_key: X}", "wandb: {api_key: …}"),
        ("# old: mlflow_token: X", "# old: mlflow_token: …"),
        (" eos_token: </s>", " eos_token: </s>"),
    ],
)
def test_a_configs_secret_stays_out_of_the_report(line, shown):
    assert hide_in_config(line) == shown
