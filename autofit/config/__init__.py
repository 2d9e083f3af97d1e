"""Reads and edits a job's command line, variables and config files in place, and changes no other byte.

`editor` holds a copy of all three. An edit goes through one of the `refs`, to a flag in `argv` or a key in a `document`
(parsed by `reading` and `syntax`). `script_settings` finds a setting by its name, `setting_roles` says what it is for,
and `diagnostics` its faults. Around the job are `installed` packages, `included` configs, and `access` to written ones.
"""
