"""Whether two launches got the same loss and gradient in their first update."""

import math

from autofit.core.facts import Gradient, LoopFacts

# Kernels round differently in 16 bits.
TOLERANCE = {32: 2e-3, 16: 5e-2}


def same_start(one: Gradient, other: Gradient) -> bool:
    """Whether both began from the same weights, up to a cast to 16 bits."""
    if len(one.weights) != len(other.weights):
        return False
    return all(math.isclose(*pair, rel_tol=0.02, abs_tol=1e-6) for pair in zip(one.weights, other.weights, strict=True))


def disagreement(
    one: Gradient, other: Gradient, compute_bits: int, accumulation: int, slack: float = 0.0
) -> str | None:
    # A long sum of equal gradients in 16 bits loses more with each term.
    tolerance = TOLERANCE[32] if compute_bits >= 32 else max(TOLERANCE[16], accumulation / 1024)
    for name, mine, theirs in (("loss", one.loss, other.loss), ("gradient norm", one.norm, other.norm)):
        if not math.isclose(mine, theirs, rel_tol=tolerance + slack, abs_tol=1e-6):
            return f"on the same samples, the {name} was {mine:.4g} against {theirs:.4g}"
    return None


def on_uneven_samples(one: LoopFacts | None, other: LoopFacts | None) -> tuple[Gradient, Gradient] | None:
    """The gradients of two launches on samples of unequal length, if they can be compared."""
    if not (one and other and one.uneven_gradient and other.uneven_gradient):
        return None
    pair = (one.uneven_gradient, other.uneven_gradient)
    is_alike = one.uneven_samples == other.uneven_samples and same_start(*pair)
    return pair if is_alike and all(gradient.norm for gradient in pair) else None
