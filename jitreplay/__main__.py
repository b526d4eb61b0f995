import sys

from jitreplay.diagnostics.cli import main

sys.exit(main())
