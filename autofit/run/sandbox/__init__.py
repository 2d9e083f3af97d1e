"""Keeps a trial from changing the user's files, whoever writes.

`rules` says which folders take real writes. The guardian's child applies them with `mounts` or `landlock` before it
becomes the launcher, and `tiers` tests which of the two works here. `home` holds what outlives one trial, `prepared`
picks the files that later trials get, and `blame` tells the sandbox's failures from the job's.
What the guardian imports (`kernel`, `mounts`, `landlock`, `files`, `log`) needs only the standard library.
"""
