# SHIM
from autofit.tuning.history import TrialHistory

Trials = TrialHistory
