"""Starts, watches and stops one launch, and says what came of it.

`runner.observe` runs a written job under the `guardian` with the probe injected, and follows the probe's records in a
`Reading` while the `watchdog` decides when to stop. `judge` turns the reading into a Trial.
Imports `job`, `hardware`, `diagnose`, `core` and `probe.records`.
"""
