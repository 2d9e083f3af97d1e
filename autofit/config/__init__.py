"""Reads and edits a job's command line, variables and config files in place, and changes no other byte.

A `JobEditor` is an editable copy of all three. Whoever edits goes through a `SettingRef`, which is a flag in an `Argv`,
a key in a `Document`, or a variable. Nothing here knows what a setting means.
"""
