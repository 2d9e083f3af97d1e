"""The one cost model: memory and speed without running the job. It orders and explains; only a trial vets.

`tracer/` runs the model's own code on fake tensors, in a subprocess that is the only place with torch, and `model` asks
it. `activations` gives what a step holds, from a trace or else by a rule of thumb. The engines' own `cost` gives all
the rest, and `speed` the time. `predictor` adds them up to a forecast, and `prior` for a job that a trial has seen.
"""
