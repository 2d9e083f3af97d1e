"""The end of a trial, in which the script's own code evaluates and saves.

`ending` gives the loop its last updates, tells the phases apart, and reports what ran. `steering` takes the script
through its periodic branches and out of its loops, which `branches` finds in the source. `evaluation` keeps a long
evaluation short, and `saves` hears of each write of weights.
"""
