"""The main job on the oldest transformers and accelerate that autofit supports."""

from tests.cuda.jobs import pins
from tests.project import GiB


def test_the_example_goes_from_out_of_memory_to_trained_on_two_cards(project_in):
    project = project_in("oldest")
    job = "train.py --config config.yaml --max_steps 2 --eval_steps 2"
    options = f"--memory-limit 0.8GiB {pins(checkpointing=None, micro_batch='4,8')}"
    with project.cards.watch() as peaks:
        ran = project.autofit(f"launch {options} {job}")
    assert (ran.result["as_given"]["verdict"], ran.result["global_batch"]) == ("device_oom", 64)
    assert {"worst_batch", "eval", "save"} <= set(ran.result["checked"])
    assert ran.result["fingerprint"]["transformers"].startswith("4.46")
    assert 'finished: {"steps": 2' in ran.err
    assert max(peaks.cards) <= 0.8 * GiB
