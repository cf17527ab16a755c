import sys

from trtcheck.commands import main

sys.exit(main())
