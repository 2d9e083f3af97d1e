"""Keeps tokens, keys and passwords out of what autofit writes and prints. `hiding` is the way in."""
