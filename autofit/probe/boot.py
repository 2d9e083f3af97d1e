"""Copied into a trial as `sitecustomize`: starts the probe, then runs the sitecustomize that it hides."""

import importlib.machinery
import importlib.util
import os
import sys

if __name__ == "sitecustomize":
    importlib.import_module("_autofit_probe.hooks").install()
    here = os.path.dirname(os.path.abspath(__file__))
    elsewhere = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
