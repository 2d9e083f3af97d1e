"""autofit finds the fastest training configuration that fits, with short real trials, and trains with it."""

__version__ = "0.1.0"
