"""`python -m syn2real`"""

import sys

from syn2real.cli import main

sys.exit(main())
