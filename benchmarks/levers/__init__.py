"""Today's autofit beside a released one: `cases` are tuned by both in `runs`, and compared in `__main__`."""
