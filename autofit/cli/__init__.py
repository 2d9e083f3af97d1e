"""The commands: each parses, calls and prints. Work is imported only once it is asked for, so --help is instant.

`main` picks the command. `launch` and `tune` are in `task`, and each other has a file of its name. `arguments` divides
a command line between autofit and the job, and `options` reads autofit's part together with autofit.yaml.
"""
