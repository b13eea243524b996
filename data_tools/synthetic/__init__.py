"""Generated rows in Criteo's format, for trying things out without a download."""
