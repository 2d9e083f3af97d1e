"""Keeps a trial from changing the user's files, whoever writes.

`policy` decides for a whole tuning: it has `tiers` test what works here, `prepared` pick the files that later trials
get, and `blame` tell the sandbox's failures from the job's. `writable` says which folders take real writes, and the
guardian's child applies that through `entry`, with `mounts` or `landlock`. `home` holds what outlives one trial,
`caches` makes the missing cache folders, and `scratch` takes a trial's writes. What the guardian imports needs only the
standard library.
"""
