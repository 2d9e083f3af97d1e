"""Memory and speed. `driver` has the order of a trial, `feed` makes its batches, and a `Meter` reads the device."""
