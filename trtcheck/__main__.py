import sys

from trtcheck.cli import main

sys.exit(main())
