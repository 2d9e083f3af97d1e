"""Jobs that pass a naive trial of three steps and run out of memory later."""

import pytest

from tests.cuda.jobs import pins
from tests.project import QUIET

pytestmark = pytest.mark.slow
MODEL = "--hidden 512 --layers 4 --vocabulary 16384"
FSDP = "accelerate launch --config_file fsdp.yaml"
FSDP_YAML = """\
distributed_type: FSDP
fsdp_config:
  fsdp_sharding_strategy: FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_use_orig_params: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_sync_module_states: false
"""
WIDE = "--hidden 1024 --layers 10 --max_length 32 --per_device_train_batch_size 1 --rows 32"
# Cards, GiB of each, the job, and where its trouble lies.
JOBS = {
    "one long sample late in the epoch": (
        *(1, 2.5),
        f"python tiny.py {QUIET} {MODEL} --usual_length 128 --max_length 2048 --rows 64 --quirk in_order",
        "step",
    ),
    "long evaluation samples": (
        *(1, 2.5),
        f"python tiny.py {QUIET} {MODEL} --max_length 128 --rows 64 --eval_rows 16 --eval_length 2048 "
        "--eval_strategy epoch",
        "eval",
    ),
    "a full-state save under sharding": (
        *(2, 1.8),
        f"{FSDP} --num_processes 2 tiny.py {QUIET} {WIDE} --bf16 --save_strategy epoch --quirk gathers_on_device",
        "save",
    ),
    "accumulation under FSDP": (
        *(4, 1.1),
        f"{FSDP} --num_processes 4 tiny.py {QUIET} {WIDE} --optim sgd --gradient_accumulation_steps 4",
        "step",
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_it_runs_to_the_end_under_autofit(project_on, record_property, name):
    count, gib, job, phase = JOBS[name]
    project = project_on(count, gib)
    project.write("fsdp.yaml", FSDP_YAML)
    job += " --num_train_epochs 1"
    project.run(f"{job} --max_steps 3 --gradient_accumulation_steps 1 --eval_strategy no --save_strategy no")
    assert "CUDA out of memory" in project.run(job, expect=1).err

    ran = project.autofit(f"launch {pins(sharding=None, allocator=None)} -- {job}")
    result = ran.result
    assert (result["as_given"]["verdict"], result["as_given"]["phase"]) == ("device_oom", phase)
    assert result["changes_training"] == []
    assert '"finished": ' in ran.out
    given = result["as_given"]["candidate"]
    record_property("changed", {knob: value for knob, value in result["knobs"].items() if value != given[knob]})
