"""Which launch comes next. Pure logic: the runner is passed in, and every decision follows from the trials so far.

That is what lets a search that was interrupted, or steered anew with --pin, go on from its stored trials.
`space` lists what may be tried, `knowledge` what the trials have ruled out, and `estimator` what the rest would
take; a `board` holds the three. `choice` weighs the `launches` that could come next, with `study` for those that it
cannot tell apart, and `search` goes on until it has an answer. `ranking` picks the winner, and `split_check` and
`gradients` hold it against the job's own training. Imports only `core`.
"""
