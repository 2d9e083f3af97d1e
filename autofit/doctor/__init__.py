"""`autofit doctor`: what this machine and this environment can do."""
