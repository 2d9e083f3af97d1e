"""Names a failure, from its exception or from a log. Imports only `core`.

`text` turns bytes into clean pieces, and `error_messages` lists what to look for. `log` makes a `finding` of each
and picks the first real failure, whose `frames` say where it was. `failures` makes a trial's verdict of that.
"""
