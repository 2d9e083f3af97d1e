"""What shows that two configs train alike: the gradient, the optimizer, the schedule and the number of updates.

`loop_check` runs a few updates under an `UpdateWatch`. `exits` tells from a script's source when its loop would stop.
"""
