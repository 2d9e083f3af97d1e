"""Paths as they are stored."""

import os


def portable(path: str) -> str:
    """Relative where it lies in the working folder, so that a project can be moved with its results."""
    here = os.getcwd()
    if path == here:
        return "."
    return path.removeprefix(os.path.join(here, ""))
