"""One whole tuning: check the input, reuse a result or learn the facts and search, write the files, hand over.

`tune` is the way in. Reuse must be quick, so the search and Optuna are imported only when there is something to
search. May import every package but `cli` and `planning`.
"""
