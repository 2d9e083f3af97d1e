"""The result folder, and the fingerprint that says whether what it holds still applies.

Every file is written whole and then renamed, so none is ever torn. Imports `job`, `hardware` and `core`.
"""
