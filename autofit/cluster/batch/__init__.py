"""What `autofit sbatch` puts into a template.

`directives` reads sbatch's own options, and `resources` completes them. `command` fits the user's command to the
allocation, with `shell_string` for one inside `bash -c`. `binds` finds the folders that a container must see.
`script` joins these for one `request`, and picks the template.

This runs on a login node, where the job's libraries and files may be missing. Whatever depends on the allocation is
written as a shell variable, so the script also holds when sbatch is given another number of nodes.
"""
