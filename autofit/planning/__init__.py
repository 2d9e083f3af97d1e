"""`autofit plan`: what a job would take, and what else could run, without a trial.

`plan_input` gathers what is to be planned, from a command or a description, and notes what it had to assume. `doubts`
and `unmodelled` widen a verdict by those. `options` ranks the search's own space by prediction, `edits` spells an
option as lines to change, `nodes` compares numbers of nodes over the job's `length`, and `plan` puts them together.
"""
