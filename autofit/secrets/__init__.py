"""Keeps tokens, keys and passwords out of what autofit writes and prints.

`names` tells a secret by its setting's name, and `shapes` finds one in free text. `sources` collects those of a job
with both, and `hiding` replaces them.
"""
