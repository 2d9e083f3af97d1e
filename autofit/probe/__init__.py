"""The only code that runs inside the user's process, and the format in which it reports.

Each trial copies this package into its own folder as `_autofit_probe`, with `boot.py` beside it as `sitecustomize`,
so autofit's site-packages never reach the job's path. It therefore uses relative imports and nothing else of autofit.
`records` needs only the standard library, and is the one module that the rest of autofit may import.

`hooks` wraps accelerate, transformers and torch as the job imports them, and tells a `Session` what happens.
When the job starts to iterate its training data, `program` takes over the feeding and measures. It begins with
the `loop_check`, which rests on `samples`, `draws`, `schedule`, `exits` and `conditions`.
`reads` records what the job reads.
"""
