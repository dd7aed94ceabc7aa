import sys

from gradwhy.cli import main

sys.exit(main())
