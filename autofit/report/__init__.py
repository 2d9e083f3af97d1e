"""What the user reads: progress, summaries in words, and report.html. Talk goes to stderr.

`page` renders the page that `result_page` and `plan_page` fill. Imports `job`, `hardware`, `core` and `probe.records`.
"""
