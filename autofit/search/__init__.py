"""Which launch comes next. Pure logic: the runner is passed in, and every decision follows from the trials so far.

That is what lets a search that was interrupted, or steered anew with --pin, go on from its stored trials.
`space` lists what may be tried, `knowledge` what the trials have ruled out, `estimator` what the rest would take,
and `launches` what can be measured together. `study` orders what the estimator cannot tell apart, and `search` puts
them together. Imports only `core`.
"""
