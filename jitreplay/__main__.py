import sys

from jitreplay.cli import main

sys.exit(main())
