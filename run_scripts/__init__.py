"""The `mxzoo` command and the bash launchers."""
