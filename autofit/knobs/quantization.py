"""Frozen weights in 8 or 4 bits, by bitsandbytes. `engines` has the rules for sharding them."""

from autofit.knobs.base import Cost, Effect, Harm, Knob, Rule
from autofit.knobs.domains import Choices
from autofit.knobs.spelling import Spelling

KNOB = Knob(
    name="quantization",
    domain=Choices("none", "8bit", "4bit"),
    effect=Effect.TRAINING,
    harm=Harm(
        rank=20,
        describe=lambda value, *_: f"quantization {value} rounds the frozen weights under the adapters",
        competes_on_speed=True,
    ),
    cost=Cost(acts_at_load=True, speed_doubt=0.08),
    packages={"8bit": "bitsandbytes", "4bit": "bitsandbytes"},
    rules=(
        Rule(
            ("quantization",),
            lambda c, p: c.quantization != "none" and not p.model.provisional and not p.model.quantizable,
            "quantized weights cannot be trained, so it needs frozen ones with adapters such as LoRA",
        ),
    ),
    spellings=(
        Spelling(("load_in_4bit", "use_4bit", "use_4bit_quantization"), {"4bit": True, "none": False}, False),
        Spelling(("load_in_8bit", "use_8bit", "use_8bit_quantization"), {"8bit": True, "none": False}, False),
        Spelling(("quantization_bit", "quantization_bits"), {"none": None, "8bit": 8, "4bit": 4}),
    ),
)
