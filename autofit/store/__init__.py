"""The result `folder`, and whether what it holds still applies.

The `fingerprint` has what is known of a job without a launch, and `reads` what its trials were seen to read, by
`recording`; both hash by `contents`. The `archive` keeps earlier results, `arrays` gives each task of a SLURM array a
folder, and `run_script` writes run.sh. Every file is written whole and then renamed. Stored formats only gain fields.
"""
