"""Between what the user typed and a Candidate, in both directions. No other package knows a flag's or key's spelling.

A `Job` is the user's command and files as they were read. Writing a candidate edits a `Draft` of them:
`launchers/` know a launcher's options, `frameworks/` how a script spells its knobs, and `engines/` DeepSpeed's and
FSDP's settings. All three edit through a `Place`, which is a flag, a key in a `Document`, or a variable.
Imports `hardware` and `core`.
"""
