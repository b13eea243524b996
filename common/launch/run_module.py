"""`python -m MODULE ARG...`, but without the working directory on the path, where another `common` may lie."""

import runpy
import sys

if __name__ == "__main__":
    del sys.path[0], sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
