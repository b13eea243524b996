"""Census-Income (KDD), the customary test of multi-task models."""
