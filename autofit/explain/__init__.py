"""`autofit explain`: from the first real failure in a log, which `diagnose` finds, to what to change.

`figures` reads an out-of-memory message, `cures` has the advice for each cause, and `explain` adds a plan's.
"""
