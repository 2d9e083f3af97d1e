"""Reads a script's `code` without running it: its `declared` options and literals, its `python_settings`,
and its way of `saving`."""
