"""`launch --recover`: all that happens in autofit's own process, before a supervised training and after its crash.

`launch` is the way in. It keeps a `record` of the training and hands over to the package `supervise`. After a crash,
`recover` finds the `cause` and the job's own `checkpoints`, has the search find a `leaner` config, and gets the `proof`
that it resumes. `aftermath` stores that, with `scripts` for the next submission.
The sentences are in `report.recoveries`.
"""
