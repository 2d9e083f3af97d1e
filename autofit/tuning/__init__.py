"""One whole tuning. `tune` is the way in, and the files follow its flow.

Within a `context`, `reuse` a stored result or `measure` one: by `reconfirm` or a search, both of which run `launches`
within a `budget`, and come to a `conclusion`. Then `write_out` the files, and `handover` to the training. A search is
told of `checkpoints`, and starts from a `prior` and a `warm_start`. The result's sentences are in `report`.
Reuse must be quick, so `measure`, the search and the page are imported only when they are needed.
"""
