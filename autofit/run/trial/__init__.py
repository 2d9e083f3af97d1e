"""What a trial adds to a launch.

On each node, `launch` injects the probe, reads its `records` and keeps a `log`. On the first, `observe` gathers all
nodes' `events` until the `watchdog`, a guard or the job ends the launch, and `judge` makes a Trial of them.
"""

LOG = "log.txt"  # in a trial's folder
RECORDS = "records"  # the folder beside it, for the probe's events
