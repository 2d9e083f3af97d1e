"""Starts, watches and stops one launch, on one node or many.

The `runner` takes a `request`, tells what happens as events, and gives a `LaunchResult`. On each node the command runs
under a `guardian`, so that none of its `processes` outlives it. `trial` adds the probe, the log, the watchdog and the
verdict, and `sandbox` keeps a trial from the user's files. The other nodes are reached through `cluster`.
"""
