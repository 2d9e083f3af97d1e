# SHIM
from autofit.report.phrases import layout, measured, rate, speed, split, spread, verdict

__all__ = ["layout", "measured", "rate", "speed", "split", "spread", "verdict"]
