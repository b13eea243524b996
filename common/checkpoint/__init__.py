"""Checkpoints: atomic commit, base and delta, retention, suspension and export.

A loop of your own needs `common.checkpoint.checkpointer.Checkpointer`; see docs/checkpoints.md.
"""
