"""Reads a script's `code` without running it: its `declared` options and literals, and its way of `saving`."""
