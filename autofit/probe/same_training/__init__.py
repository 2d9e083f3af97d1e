"""What shows that two configs train alike: the gradient, the optimizer, the schedule and the number of updates.

`loop_check` runs a few updates under an `update_watch`, on `samples` or `own_samples`, with `fixed_randomness`.
`optimizer` reads the rule and the schedule. `exits` tells when a script's loop would stop, from
the `conditions` and `expressions` in it.
"""
