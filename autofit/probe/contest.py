"""# SHIM"""

from .measure.close_calls import undecided as undecided
