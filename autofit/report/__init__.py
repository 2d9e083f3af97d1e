"""What the user reads: progress while trials run, and the closing summary. Talk goes to stderr.

Imports `hardware` and `core`.
"""
