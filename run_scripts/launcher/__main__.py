import sys

from run_scripts.launcher.main import main

sys.exit(main())
