"""Answers without a trial: `plan` for a job that has yet to run, `explain` for a failed one, `doctor` for the machine.

`subject` gathers what is to be planned, from a command or a description, and notes what it had to assume. `options`
ranks what else could run, and `edits` spells an option as lines to change. For a failure, `readings` interprets
its figures and `cures` has what is known to help. May import every package but `cli`.
"""
