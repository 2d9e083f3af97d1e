"""Reads a script without running it: its options, the literals in its calls, and how it saves."""
