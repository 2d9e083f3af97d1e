"""Memory and speed without running the job. It orders and explains; only a trial vets.

`tracer/` runs the model's own code on fake tensors, in a subprocess that is the only place with torch, and `model` asks
it. `activations` gives what a step holds, `engines` what stays between steps and what each engine adds, `speed`
how long it takes, and `predictor` puts them together. Imports `hardware` and `core`.
"""
