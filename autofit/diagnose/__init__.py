"""Names a failure from its exception, or from a log when a rank died without one. Imports only `core`."""
