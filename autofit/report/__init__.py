"""What the user reads: progress, summaries in words, and report.html. Talk goes to stderr.

`reasons` and `notes` make a result's sentences from typed values, and `summary` lays them out. `page` renders the page
that `result_page` and `plan_page` fill. `phrases` has what they all share.
"""
