"""Starts, watches and stops one launch, and says what came of it.

A `launch` runs a written job on one node, under the `guardian` and with the probe injected, and tells of it in records.
`runner.observe` gathers all nodes' records in a `Reading` while the `watchdog` decides when to stop. `judge` turns the
reading into a Trial.
Imports `job`, `hardware`, `diagnose`, `core` and `probe.records`.
"""
