"""The kernel that computes attention."""

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.knobs.base import Effect, Knob, Rule
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import Spelling

IMPLEMENTATIONS = {"eager": "eager", "sdpa": "sdpa", "flash": "flash_attention_2"}  # as transformers names them


def _flash_cannot_run(candidate: Candidate, problem: Problem) -> bool:
    device = problem.facts.device
    is_before_ampere = device is not None and device.capability < 8
    return candidate.attention == "flash" and (problem.facts.compute_bits > 16 or is_before_ampere)


KNOB = Knob(
    name="attention",
    domain=Choices("eager", "sdpa", "flash"),
    effect=Effect.NUMERICS,
    packages={"flash": "flash-attn"},
    needs_gpu=("flash",),
    rules=(
        Rule(("attention",), _flash_cannot_run, "flash attention needs 16-bit compute and an Ampere or later GPU"),
        Rule(
            ("attention",),
            lambda c, p: c.attention != "eager" and c.attention not in p.model.attentions,
            "the model does not support it",
        ),
        Rule(
            ("attention",),
            lambda c, p: c.attention == "eager" or (c.attention == "sdpa" and p.given.attention == "flash"),
            "it is neither faster nor leaner than the job's own",
            advisory=True,
        ),
    ),
    spellings=(
        Spelling(("attn_implementation", "attn_impl", "attention_implementation"), IMPLEMENTATIONS),
        Spelling(("use_flash_attn", "use_flash_attention", "use_flash_attention_2"), {"flash": True}, False),
    ),
    variable="ATTN_IMPLEMENTATION",
)
