"""Checks that a candidate is really in force, and that it trains as the job does. Each is a pure function.

`in_force` and `same_training` judge one launch while it runs. `gradients` and `loop` compare two launches.
"""
