"""The contract that every registered framework keeps, on files alone. tests/frameworks runs the real ones."""

import pytest

from autofit import frameworks
from autofit.analysis.code import Code
from autofit.core.errors import OutOfScopeError, UsageError
from autofit.core.facts import Facts
from autofit.frameworks.knob_settings import SPELLINGS
from autofit.frameworks.own_script import OwnScript
from autofit.job import unlaunched
from autofit.knobs import KNOBS
from autofit.knobs.base import Knob
from autofit.knobs.domains import Numbers
from autofit.knobs.spelling import Spelling
from autofit.search.rules import barred_by_job
from tests.unit.frameworks import COMMANDS, CONFIGS, install, write

EVERY_FRAMEWORK = pytest.mark.parametrize("framework", [*frameworks.registered(), OwnScript])
# The lines by which a copy of each one's entry point is told.
SCRIPTS = {
    "llamafactory": "from llamafactory.train.tuner import run_exp\nrun_exp()",
    "axolotl": "from axolotl.train import train\nfire.Fire(do_cli)",
    "trl": "parser = TrlParser(SFTConfig)",
}
CHANGES = [
    {"micro_batch": 2, "accumulation": 4},
    {"checkpointing": "off"},
    {"checkpointing": "on"},
    {"checkpointing": "offload"},
    {"attention": "flash"},
    {"attention": "eager"},
    {"fused_loss": "on"},
    {"eval_batch": 1},
    {"quantization": "4bit"},
    {"quantization": "8bit"},
    {"cutoff": 1024},
    {"optimizer": "8bit"},
]


def module_job(desk, framework, config="seed: 1  # as typed\n"):
    """The least job that any framework has: one of its modules, and a config."""
    desk.file("x.yaml", config)
    return desk.job(f"torchrun --nproc_per_node 2 -m {framework.package or 'mine'}.train x.yaml")


def test_each_built_in_one_has_its_commands_and_a_script_here():
    assert set(COMMANDS.values()) == set(SCRIPTS) == {framework.package for framework in frameworks.BUILT_IN}


@pytest.mark.parametrize(("package", "code"), [*SCRIPTS.items(), (None, "import axolotl, llamafactory, trl")])
def test_it_detects_its_own_script_and_no_other(desk, package, code):
    desk.file("t.py", code)
    detecting = {framework.package for framework in frameworks.registered() if framework.detect(Code(["t.py"]))}
    assert detecting == {package} - {None}


@pytest.mark.parametrize("framework", [framework for framework in frameworks.registered() if framework.command])
def test_its_command_is_known_by_each_name_and_refused_where_it_does_not_train(desk, framework):
    for program in [*framework.command.names, *(f"python -u -m {module}" for module in framework.command.modules)]:
        assert frameworks.begins_command(program.split())
        with pytest.raises(OutOfScopeError, match="tuned"):
            desk.job(f"{program} chat x.yaml")


@EVERY_FRAMEWORK
def test_its_review_keeps_the_checks_that_all_share(desk, framework):
    try:
        told = module_job(desk, framework, "seed: 1\nseed: 2\n").warnings[0].message
    except UsageError as error:
        told = str(error)
    assert told == "x.yaml, line 2: seed is already set on line 1"


@EVERY_FRAMEWORK
@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_its_constraints_allow_no_value_that_it_fails_to_write(desk, framework, changes):
    written = desk.write(module_job(install(desk), framework, "learning_rate: 1\n"), trainer=False, **changes)
    if barred_by_job(desk.problem.given.replace(**changes), desk.problem) is None:
        assert changes.items() <= desk.reread(written).given(Facts()).items()


@EVERY_FRAMEWORK
def test_it_is_recognised_and_described_without_a_launch(desk, framework):
    job = module_job(desk, framework)
    assert type(job.opened(Facts()).framework) is framework
    assert job.warnings == []
    assert framework.default_knobs.items() <= unlaunched.read(job).given.items()


@EVERY_FRAMEWORK
def test_each_value_that_it_can_spell_reads_back(desk, framework):
    for knob, spellings in (framework.spellings or SPELLINGS).items():
        keys = dict.fromkeys(name for spelling in spellings for name in spelling.names)
        for value in KNOBS[knob].choices or (3,):
            if any(spelling.says(value) for spelling in spellings):
                own = {knob: next((other for other in KNOBS[knob].choices if other != value), 8)}
                written = desk.write(module_job(desk, framework), own=own, more={"keys": keys}, **{knob: value})
                assert written.files["x.yaml"].startswith("seed: 1  # as typed\n")
                assert desk.job(" ".join(written.command)).given(Facts())[knob] == value, written.files


@pytest.mark.parametrize("line", COMMANDS)
@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_each_form_of_its_command_takes_each_knob(desk, line, changes):
    own = {"checkpointing": "on" if changes.get("checkpointing") == "off" else "off"}
    written = write(install(desk), line, own=own, **changes)
    assert barred_by_job(desk.problem.given.replace(**changes), desk.problem) is None
    assert written.command[:2] == line.split()[:2]
    again = desk.job(" ".join(written.command))
    assert again.warnings == []
    assert changes.items() <= again.given(Facts()).items()


@pytest.mark.parametrize("line", COMMANDS)
def test_unchanged_it_is_the_same_file_and_a_trial_gets_its_own_port(desk, line):
    assert write(install(desk), line).files["x.yaml"] == CONFIGS[COMMANDS[line]]
    bound = desk.job(line).as_given(port=45678)
    assert "45678" in " ".join([*bound.command, *bound.environment.values()])


@pytest.mark.parametrize("line", COMMANDS)
@pytest.mark.parametrize(("own", "wanted"), [(0, 2), (2, 0)])
def test_a_new_knob_needs_only_its_usual_spelling(desk, monkeypatch, line, own, wanted):
    for name, key in {"workers": "dataloader_num_workers", "wings": "wings"}.items():
        knob = Knob(name=name, domain=Numbers(least=0), spellings=(Spelling((key,)),))
        monkeypatch.setitem(KNOBS, name, knob)
        monkeypatch.setitem(SPELLINGS, name, knob.spellings)
    text = CONFIGS[COMMANDS[line]] + "dataloader_num_workers: {}\n"
    written = write(install(desk), line, text.format(own), workers=wanted)
    assert (desk.problem.given["workers"], desk.problem.given["wings"]) == (own, None)
    assert {"workers", "wings"} & set(desk.problem.constraints.fixed) == {"wings"}
    assert written.files["x.yaml"] == text.format(wanted)
