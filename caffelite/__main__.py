import sys

from caffelite.cli import main

sys.exit(main())
