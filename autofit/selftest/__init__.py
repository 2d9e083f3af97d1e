"""`autofit doctor --self-test`: autofit on this machine's GPUs, held against runs that it has no part in.

It uses autofit as a user would, by its commands. `scripts` are the job, and are only ever run as programs. `run` sets
up the `project` and finds the `gpus`. Then `stages` runs the commands, `checks` judges their figures, `leftovers` looks
for what a tuning left behind, and the `report` is written after each stage.
"""
