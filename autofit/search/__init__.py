"""Which launch comes next. Pure logic: the runner is passed in, and every decision follows from the trials so far.

That is what lets a search that was interrupted, or steered anew with --pin, go on from its stored trials.
`search.next_step` has the whole on one screen:

- Prune. `space` lists what may be tried, in tiers by harm, less what `rules` forbid. `evidence` tells
  what the trials have ruled out, and `state` what is left. `escalation` says which tier to look in.
- Rank. An Optuna `study` asks a sampler for a candidate. Ours is `policy`, which goes by the `estimator`.
- Measure. `sweeps` adds the candidates that can share its launch: those of the same layout.
- Pick. `ranking` names the winner.
- Confirm. It gets a launch of its own, which `split_check` and `numerics_check` hold against the job's own training.
"""
