"""The `mxzoo` command and the bash launchers."""

import importlib
import os
import sys

# Upstream's launchers put folders with a `common` of their own on PYTHONPATH. Once ours is loaded, its modules are
# found through the package. The path is left as it was, for the scripts that `mxzoo run` starts.
sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
importlib.import_module("common")
importlib.import_module("data_tools")
del sys.path[0]
