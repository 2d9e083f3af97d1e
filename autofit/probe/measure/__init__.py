"""Memory and speed. `driver` has the order of a trial, and `stepper` makes the job's loop take each update.

`feed` makes the batches, from `sample_sizes` and `typical_updates`. `own_feed` stands in for it where the script
makes its own. `memory` holds peaks against the budget, `speed` times updates with the help of `new_shapes` and
`close_calls`, and `eval_and_save` checks the rest of the job.
`meters` read the device: `cpu_meter`, or `cuda_meter` with `counters`, `allocator_cap` and `out_of_memory`.
"""
