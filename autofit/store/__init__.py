"""The result folder, and whether what it holds still applies.

The `fingerprint` has what is known of a job without a launch, and `reads` what its trials were seen to read.
Every file is written whole and then renamed, so none is ever torn. Stored formats only gain fields: see `older`.
"""
