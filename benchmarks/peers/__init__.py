"""autofit beside its peers: `jobs` are run by `runs`, tuned by each of `tuners`, and compared in `__main__`."""
