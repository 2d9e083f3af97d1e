"""One whole tuning. `tune` is the way in, and the files follow its flow.

`check` the input; `reuse` a stored result, or `measure` (by `reconfirm`, or a search over the `history` of trials) and
come to a `conclusion`; `write_out` the files; `handover` to the training. The result's sentences are in `report`.
Reuse must be quick, so `measure`, the search and the report are imported only when they are needed.
"""
