"""`autofit explain`: from the first real failure in a log to what to change."""
