"""Runs a model's own code on fake tensors, in a process of its own and in the job's environment.

Like the probe, it imports nothing else of autofit. `serve` answers JSON lines: first what the `model` is made of, and
then for each `StepSettings` what one `step` holds. The step runs once, at a batch and a length that are primes, so
`ledger` can tell how each tensor grows with either. `kernels` stands in for those that only a GPU has.
"""
