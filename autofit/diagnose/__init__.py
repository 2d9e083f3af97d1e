"""Names a failure, from its exception or from a log. Imports only `core`.

`text` turns bytes into clean pieces, `spellings` lists what to look for in them, `log` finds those and picks the first
real failure, and `frames` and `figures` read what stands around it. `failures` makes a trial's verdict of that.
"""
