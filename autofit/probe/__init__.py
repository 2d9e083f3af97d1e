"""The only code that runs inside the user's process, and the format in which it reports.

Each trial copies this package into its own folder as `_autofit_probe`, with `boot.py` beside it as `sitecustomize`,
so autofit's site-packages never reach the job's path. It therefore uses relative imports and nothing else of autofit.
The rest of autofit imports only `config` (what a trial is asked), and `events` and `facts` (what it answers).

The probe imports no library before the job does, since scripts set variables first. So the modules that are loaded at
the start import those that need torch inside their functions.

`hooks` and `loops/` wrap the libraries as the job imports them, and tell a `Session` what happens. When the job starts
to iterate its training data, `measure/` takes over the feeding. It reads back the `knobs/` in force, runs the checks in
`same_training/`, and measures. `ending/` then lets the script evaluate and save by itself. `sandbox/` keeps the trial
from leaving a trace, and `reads` records what the job reads.
"""
