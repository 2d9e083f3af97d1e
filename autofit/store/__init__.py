"""The result `folder`, and whether what it holds still applies.

The `fingerprint` has what is known of a job without a launch, and `reads` what its trials were seen to read, by
`recording`; both hash by `contents`. `file_names` and `places` let a copy of a config or project be the same job.
The `archive` keeps earlier results, `arrays` gives each task of a SLURM array a folder, and `relatives` finds the
results of an array or a sweep. `run_script` and `git_ignore` write those files. `listing`, `patch` and `cleaning` are
behind `show` and `clean`.

`files` writes each whole and then renames it. Stored formats only gain fields.
"""
